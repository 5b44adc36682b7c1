"""torch.distributed's calls on the "cliq" backend, against what plain tensor arithmetic gives."""

import functools
import gc
import itertools
import os
import sys
import threading
import time
import unittest
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import DEVICE, IS_MOCKED, TIMEOUT, Ranks, dense, die, needs_real_tensors, on_ranks, sample, strided
from torch.distributed import ReduceOp

import cliq
import cliq.torch

ON_CPU = DEVICE == "cpu"
only_on_cpu = unittest.skipUnless(ON_CPU, "it is slow, and has no CUDA tensors")
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or, ReduceOp.BXOR: torch.bitwise_xor}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool)
# Newer versions of PyTorch have renamed these.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def blocking(call, *arguments, **options):
    call(*arguments, **options)


def waited(call, *arguments, **options):
    call(*arguments, **options, async_op=True).wait()


def polled(call, *arguments, **options):
    work = call(*arguments, **options, async_op=True)
    while not work.is_completed():
        os.sched_yield()


def by_future(call, *arguments, **options):
    call(*arguments, **options, async_op=True).get_future().wait()


class Collectives(Ranks):
    def samples(self, **options):
        return [sample(rank, **options) for rank in range(self.size)]

    @on_ranks(1, 3)
    def test_reductions_of_every_type(self):
        cases = [*itertools.product(FLOATS + INTEGERS, ARITHMETIC.items())]
        cases += itertools.product(INTEGERS if ON_CPU else (), BITWISE.items())
        cases += [(torch.complex64, (ReduceOp.SUM, torch.add))]
        for (dtype, (op, combine)), make in itertools.product(cases, (blocking, waited)):
            tensor = dense(sample(self.rank, dtype=dtype))
            make(dist.all_reduce, tensor, op)
            self.same(tensor, functools.reduce(combine, self.samples(dtype=dtype)))

    @on_ranks(2)
    def test_averages_and_factors(self):
        first, second = self.samples()
        factor = self.rank + 0.5
        for make in (blocking, waited) * 600:  # more than a communicator can hold scaled sums
            make(dist.all_reduce, dense(first), dist._make_nccl_premul_sum(factor))
        for op, wanted in (
            (ReduceOp.AVG, (first + second) / 2),
            (dist._make_nccl_premul_sum(factor), 0.5 * first + 1.5 * second),
            (dist._make_nccl_premul_sum(torch.tensor([factor])), 0.5 * first + 1.5 * second),
            (dist._make_nccl_premul_sum(0.0), 0 * first),
        ):
            tensor = dense(sample(self.rank))
            dist.all_reduce(tensor, op)
            self.same(tensor, wanted)

    @on_ranks(1, 2, 3)
    def test_every_collective_in_every_form(self):
        for make, place, rows in itertools.product(
            (blocking, waited, polled, by_future), (dense, strided), (0, 2, 9000)
        ):
            self.check_reductions(make, place, rows)
            for dtype in (torch.float32, torch.int16):  # the library has no 16-bit integers
                self.check_movements(make, place, rows, dtype)
                self.check_uneven_movements(make, place, rows, dtype)
            make(dist.barrier)

    def check_reductions(self, make, place, rows):
        rank, size, root = self.rank, self.size, self.size - 1
        inputs = self.samples(rows=rows * size)
        total = sum(inputs)
        make(dist.all_reduce, tensor := place(inputs[rank]))
        self.same(tensor, total)
        make(dist.reduce, tensor := place(inputs[rank]), root)
        self.same(tensor, total if rank == root else inputs[rank])
        make(reduce_scatter_single, out := place(sample(9, rows)), place(inputs[rank]))
        self.same(out, total.tensor_split(size)[rank])
        for cuts in (size, list(range(1, size))):
            wanted = total.tensor_split(cuts)[rank]
            blocks = [place(block) for block in inputs[rank].tensor_split(cuts)]
            make(dist.reduce_scatter, out := place(wanted + 1), blocks)
            self.same(out, wanted)

    def check_movements(self, make, place, rows, dtype):
        rank, size, root = self.rank, self.size, self.size - 1
        inputs = self.samples(rows=rows, dtype=dtype)
        own, whole = inputs[rank], torch.cat(inputs)
        make(dist.broadcast, tensor := place(own), root)
        self.same(tensor, inputs[root])
        make(all_gather_single, out := place(whole + 1), place(own))
        self.same(out, whole)
        make(dist.all_gather, outs := [place(own + 1) for _ in inputs], place(own))
        self.same(outs, inputs)
        outs = [place(own + 1) for _ in inputs] if rank == root else []
        make(dist.gather, place(own), outs, root)
        self.same(outs, inputs if rank == root else [])
        if hasattr(dist, "gather_single"):
            make(dist.gather_single, place(own), out := place(whole + 1), root)
            self.same(out, whole if rank == root else whole + 1)
        make(dist.scatter, out := place(own + 1), [*map(place, inputs)] if rank == root else None, root)
        self.same(out, own)
        make(dist.all_to_all_single, out := place(whole), place(whole + rank))
        self.same(out, torch.cat([own + source for source in range(size)]))

    def check_uneven_movements(self, make, place, rows, dtype):
        def block(source, target):
            return sample(10 * source + target, rows + (source + 2 * target) % 3, dtype)

        ranks = range(self.size)
        wanted = [block(source, 0) for source in ranks]
        make(dist.all_gather, outs := [place(one + 1) for one in wanted], place(wanted[self.rank]))
        self.same(outs, wanted)
        sent, wanted = [block(self.rank, r) for r in ranks], [block(r, self.rank) for r in ranks]
        make(dist.all_to_all, outs := [place(one + 1) for one in wanted], [*map(place, sent)])
        self.same(outs, wanted)
        out, rows_of = place(torch.cat(wanted) + 1), lambda blocks: [*map(len, blocks)]
        make(dist.all_to_all_single, out, place(torch.cat(sent)), rows_of(wanted), rows_of(sent))
        self.same(out, torch.cat(wanted))

    @needs_real_tensors
    @on_ranks(2)
    def test_tensors_that_are_more_than_their_memory(self):
        total = sum(self.samples())
        for make in (blocking, by_future):
            make(dist.all_reduce, leaf := strided(sample(self.rank)).requires_grad_())
            self.same(leaf, total)
            with torch.inference_mode():
                make(dist.all_reduce, tensor := strided(sample(self.rank)))
            self.same(tensor, total)
            make(dist.all_reduce, tensor := torch._neg_view(dense(sample(self.rank))), ReduceOp.MAX)
            self.same(tensor, -torch.minimum(*self.samples()))
        wrapper = functional.all_reduce(dense(sample(self.rank)), "sum", dist.group.WORLD)
        dist.all_reduce(wrapper)
        self.same(wrapper, 2 * total)

    @on_ranks(2)
    def test_coalesced_calls(self):
        world, own = dist.group.WORLD, [sample(self.rank, rows) for rows in (2, 4000)]
        inputs = [self.samples(rows=rows) for rows in (2, 4000)]
        totals, wholes = [*map(sum, inputs)], [*map(torch.cat, inputs)]
        shares = [total.chunk(2)[self.rank] for total in totals]
        for device, is_async in itertools.product((None, torch.device(DEVICE)), (False, True)):
            for call, wanted in (
                (dist.all_reduce, totals),
                (all_gather_single, wholes),
                (reduce_scatter_single, shares),
            ):
                in_place = call is dist.all_reduce
                outs = [dense(one if in_place else other + 1) for one, other in zip(own, wanted, strict=True)]
                with dist._coalescing_manager(world, device, is_async) as manager:
                    for out, source in zip(outs, own, strict=True):
                        call(out, *(() if in_place else (dense(source),)))
                manager.wait()
                self.same(outs, wanted)
        with dist._coalescing_manager(world, torch.device(DEVICE), True) as manager:
            for root, tensor in enumerate(map(dense, own)):
                dist.broadcast(tensor, root, async_op=True)
        self.same(manager.works[0].get_future().wait(), [inputs[0][0], inputs[1][1]])

        if not IS_MOCKED:
            self.check_functional_calls([*map(dense, own)], inputs, totals, wholes, shares)

    def check_functional_calls(self, own, inputs, totals, wholes, shares):
        world = dist.group.WORLD
        self.same(functional.all_reduce_coalesced(own, "sum", world), totals)
        self.same(functional.all_gather_into_tensor_coalesced(own, world), wholes)
        self.same(functional.reduce_scatter_tensor_coalesced(own, "sum", [0, 0], world), shares)
        self.same(functional.broadcast(own[0], 1, world), inputs[0][1])
        swapped = torch.stack([one[self.rank] for one in inputs[0]])
        self.same(functional.all_to_all_single(own[0], None, None, world), swapped)

    @on_ranks(3)
    def test_objects(self):
        objects = [{"rank": rank, "text": "x" * 1000**rank} for rank in range(self.size)]
        dist.all_gather_object(found := [None] * self.size, objects[self.rank])
        self.assertEqual(found, objects)
        dist.broadcast_object_list(found := [objects[self.rank], self.rank], 2)
        self.assertEqual(found, [objects[2], 2])
        dist.gather_object(objects[self.rank], found := [None] * self.size if self.rank == 1 else None, 1)
        self.assertEqual(found, objects if self.rank == 1 else None)
        dist.scatter_object_list(found := [None], objects, 0)
        self.assertEqual(found, [objects[self.rank]])
        if self.rank == 2:
            dist.send_object_list(objects, 0)
        elif self.rank == 0:
            self.assertEqual(dist.recv_object_list(found := [None] * self.size, 2), 2)
            self.assertEqual(found, objects)

    @on_ranks(2)
    def test_allreduce_rmsnorm(self):
        tensor, residual, weight = dense(sample(self.rank)), dense(sample(7)), sample(8)[0]
        dist.group.WORLD.allreduce_rmsnorm(tensor, residual, dense(weight), 1e-6)
        wanted = sample(7) + sum(self.samples())
        self.same(residual, wanted)
        torch.testing.assert_close(tensor.cpu(), torch.rms_norm(wanted, [3], weight, 1e-6), rtol=1e-5, atol=0)

    @needs_real_tensors
    @on_ranks(2)
    def test_bad_arguments_are_refused_and_spoil_nothing(self):
        two, four = torch.ones(2, device=DEVICE), torch.ones(4, device=DEVICE)
        world = dist.group.WORLD
        dist.all_reduce(two)
        for words, call, *arguments in (
            ("[4] elements, but got [2]", all_gather_single, two, two),
            ("[8] elements, but got [4]", reduce_scatter_single, four, four),
            ("both torch.float32 and torch.float64", world.all_gather_single, four.double(), two),
            ("has 1 tensors, but the group has 2", dist.all_gather, [two], two),
            ("[4] elements, but got [2]", dist.all_gather, [four, four], two),
            ("[2, 2] elements, but got [2, 4]", dist.gather, two, [two, four], self.rank),
            ("[2, 2] elements, but got [2]", dist.scatter, two, [two], self.rank),
            ("4 rows cannot go to 2 ranks as [1, 2]", dist.all_to_all_single, four, four + 1, [2, 2], [1, 2]),
            (
                "4 rows cannot go to 2 ranks as [5, -1]",
                dist.all_to_all_single,
                four,
                four + 1,
                [5, -1],
                [2, 2],
            ),
            ("3 rows cannot go to 2 ranks as equal", dist.all_to_all_single, four[:3], four[:3] + 1),
            ("[4] elements, but got [2]", dist.all_to_all_single, two, four),
            ("[2, 2] elements, but got [2, 4]", world.allreduce_rmsnorm, two, two + 1, four, 0.1),
            ("cannot reduce torch.int16 with SUM", dist.all_reduce, two.short()),
            ("cannot reduce torch.bool with AVG", dist.all_reduce, two.bool(), ReduceOp.AVG),
            ("band", dist.all_reduce, two, ReduceOp.BAND),
            ("sparse", dist.all_reduce, torch.ones(2).to_sparse()),
            ("is on meta", dist.all_reduce, two.to("meta")),
            ("and meta", all_gather_single, four, two.to("meta")),
            ("root is 2", dist.broadcast, two, None, None, False, 2),
            ("tag is -1", world.send, [two.cpu()], 1 - self.rank, -1),
        ):
            with self.assertRaises(cliq.ArgumentError, msg=words) as caught:
                call(*arguments)
            self.assertIn(words, str(caught.exception))
        with self.assertRaises(OverflowError):
            world.send([two.cpu()], 1 << 32, 0)
        dist.all_reduce(two)
        self.same(two, torch.full([2], 4.0))


class InTheBackground(Ranks):
    def begin_before_the_peer(self, check):
        """Rank 1 joins the all-reduce only once rank 0 has made `check` on it."""
        dist.all_reduce(dense(sample(0)))  # the first call on a GPU sets it up, with all ranks
        dist.barrier()
        tensor = dense(sample(self.rank))
        if self.rank == 1:
            self.meet("checked")
        work = dist.all_reduce(tensor, async_op=True)
        if self.rank == 0:
            check(work)
            self.meet("checked")
        return work, tensor

    @on_ranks(2)
    def test_a_wait_that_expires_loses_nothing(self):
        def check(work):
            self.assertFalse(work.is_completed())
            self.assertRaises(cliq.DeadlineError, work.wait, timedelta(milliseconds=20))

        work, tensor = self.begin_before_the_peer(check)
        self.assertTrue(work.wait(TIMEOUT))
        self.assertTrue(work.is_completed())
        self.same([tensor, *work.result(), *work.get_future().wait()], [sample(0) + sample(1)] * 3)

    @on_ranks(2)
    def test_a_callback_may_wait_for_a_further_call(self):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        chain = []
        work, _ = self.begin_before_the_peer(lambda work: chain.append(work.get_future().then(again)))
        chain = chain or [work.get_future().then(again)]
        self.same(chain[0].wait(), 2 * (sample(0) + sample(1)))

    @on_ranks(2)
    def test_many_calls_and_many_waiters(self):
        sys.setswitchinterval(1e-6)
        tensors = [dense(sample(self.rank, rows)) for rows in range(100)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        finishers = (lambda work: work.wait(TIMEOUT), lambda work: work.get_future().wait())
        results = []
        threads = [
            threading.Thread(target=lambda f=finish: results.extend(map(f, reversed(works))))
            for finish in finishers * 2
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        self.assertEqual(len(results), 400)
        self.same(tensors, [sample(0, rows) + sample(1, rows) for rows in range(100)])

    @on_ranks(2)
    def test_a_dropped_call_keeps_its_tensor_until_it_ends(self):
        dist.all_reduce(dense(sample(0)))
        tensor = dense(sample(self.rank, 100_000))
        alive = weakref.ref(tensor)
        if self.rank == 0:
            dist.all_reduce(tensor, async_op=True)
            del tensor
            gc.collect()
            self.litter = [dense(sample(9, 100_000)) for _ in range(4)]
        self.meet("dropped")
        if self.rank == 1:
            time.sleep(0.1)  # in which rank 0 begins to destroy the group
            dist.all_reduce(tensor)
            self.same(tensor, sample(0, 100_000) + sample(1, 100_000))
            del tensor
        dist.destroy_process_group()
        self.assertIsNone(alive())


class Messages(Ranks):
    @on_ranks(2, 3)
    def test_a_ring_in_which_all_send_first(self):
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        for place, rows in itertools.product((dense, strided), (0, 2, 100_000)):
            own, wanted = sample(self.rank, rows), sample(before, rows)
            sent = dist.isend(place(own), after)
            self.assertEqual(dist.recv(out := place(wanted + 1), before), before)
            sent.wait()
            self.same(out, wanted)
            out = place(wanted + 1)
            batch = [dist.P2POp(dist.irecv, out, before), dist.P2POp(dist.isend, place(own), after)]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            self.same(out, wanted)

    @on_ranks(3)
    def test_tags_and_any_source(self):
        if self.rank > 0:
            for tag in (1, 2):
                dist.send(sample(10 * self.rank + tag), 0, tag=tag)
            return
        for tag in (2, 1):
            found = {dist.recv(out := sample(0), tag=tag): out for _ in range(2)}
            self.same([found[1], found[2]], [sample(10 + tag), sample(20 + tag)])

    @on_ranks(2)
    def test_a_message_of_another_size(self):
        for rows, words in ((4, "60"), (6, "rank 1 sent 60 bytes, but the tensor has 72")):
            if self.rank == 1:
                dist.send(sample(0), 0)
            else:
                self.assertRaisesRegex(cliq.MismatchError, words, dist.recv, sample(0, rows), 1)


class Groups(Ranks):
    @on_ranks(4)
    def test_subgroups(self):
        for members in ([0, 2], [1, 2, 3], [3]):
            group = dist.new_group(members, timeout=TIMEOUT)
            if self.rank in members:
                self.assertEqual((dist.get_backend(group), group.size()), ("cliq", len(members)))
                dist.all_reduce(tensor := dense(sample(self.rank)), group=group)
                self.same(tensor, sum(map(sample, members)))
                dist.broadcast(tensor := dense(sample(self.rank)), members[-1], group)
                self.same(tensor, sample(members[-1]))
                dist.destroy_process_group(group)
                self.assertRaisesRegex(cliq.ArgumentError, "destroyed", group.allreduce, [tensor])
        dist.group.WORLD.monitored_barrier(TIMEOUT)

    @on_ranks(3, init=False)
    def test_one_store_serves_many_starts(self):
        if self.rank < 2:
            words = (
                "did not reach the store" if self.rank else r"rank 2 did not reach the store within 0\.2 s"
            )
            self.assertRaisesRegex(cliq.DeadlineError, words, self.init, timedelta(seconds=0.2))
            dist.distributed_c10d._world.group_count = 0  # as in a restarted process
        self.meet("gave up")
        device = torch.device("cuda", torch.cuda.current_device()) if not ON_CPU else None
        for _ in range(10):
            self.init(device_id=device)
            dist.all_reduce(tensor := dense(sample(self.rank)))
            self.same(tensor, sample(0) + sample(1) + sample(2))
            dist.destroy_process_group()

    @on_ranks(2, init=False)
    def test_joining_by_an_id(self):
        self.assertRaisesRegex(ValueError, "has 3 bytes, but needs 128", cliq.torch.join, b"abc", 0, 1)
        if self.rank == 1:
            self.store.set("id", cliq.create_id())
        group = cliq.torch.join(self.store.get("id"), self.rank, 2, TIMEOUT)
        group.allreduce(tensor := dense(sample(self.rank)), ReduceOp.MAX).wait()
        group.allreduce([tensor]).wait()
        dist.all_reduce(tensor, group=group)
        self.same(tensor, 4 * torch.maximum(sample(0), sample(1)))
        group.broadcast(tensor := dense(sample(self.rank)), 1).wait()
        self.same(tensor, sample(1))
        group.shutdown()


class Faults(Ranks):
    def start(self, group=None):
        dist.all_reduce(dense(sample(0)), group=group)
        dist.barrier(group)

    def raises(self, kind, words, make, *arguments, group=None):
        """On a GPU, the host learns of a fault only after the call."""
        with self.assertRaisesRegex(kind, words):
            make(*arguments, group=group)
            (group or dist.group.WORLD).synchronize()
        self.assertRaisesRegex(cliq.Error, words, dist.all_reduce, dense(sample(0)), group=group)

    @on_ranks(3, killed=1)
    def test_a_dead_peer(self):
        self.start()
        self.meet("started")
        if self.rank == 1:
            die()
        make = blocking if self.rank == 0 else waited
        self.raises(cliq.PeerError, "rank 1", make, dist.all_reduce, dense(sample(0)))
        rest = dist.group.WORLD.without()
        self.assertEqual((rest.rank(), rest.size()), (self.rank // 2, 2))
        dist.all_reduce(tensor := dense(sample(self.rank)), group=rest)
        self.same(tensor, sample(0) + sample(2))
        rest.shutdown()

    @on_ranks(2, killed=1)
    def test_a_dead_sender(self):
        self.meet("started")
        if self.rank == 1:
            die()
        self.assertRaisesRegex(cliq.PeerError, "rank 1", dist.recv, sample(0), 1)

    @on_ranks(2)
    def test_calls_that_disagree(self):
        for make, words, calls in (
            (blocking, "18.*15|15.*18", [(dist.all_reduce, dense(sample(0, rows))) for rows in (5, 6)]),
            (
                waited,
                "i32",
                [(dist.all_reduce, dense(sample(0, 5, t))) for t in (torch.float32, torch.int32)],
            ),
            (
                by_future,
                "max",
                [(dist.all_reduce, dense(sample(0)), op) for op in (ReduceOp.SUM, ReduceOp.MAX)],
            ),
            (
                blocking,
                "broadcast",
                [(dist.all_reduce, dense(sample(0))), (dist.broadcast, dense(sample(0)), 0)],
            ),
        ):
            self.start(group := dist.new_group(timeout=TIMEOUT))
            kind = RuntimeError if make is by_future else cliq.MismatchError
            self.raises(kind, words, make, *calls[self.rank], group=group)

    @on_ranks(2)
    def test_a_fault_that_nobody_asked_for_is_raised_once(self):
        self.start()
        with self.assertRaises(cliq.MismatchError):
            dist.all_reduce(dense(sample(0, 5 + self.rank)))
            dist.destroy_process_group()
        dist.destroy_process_group()

    @only_on_cpu
    @on_ranks(2)
    def test_deadlines(self):
        group = dist.new_group(timeout=timedelta(seconds=4))  # it bounds set-up too, so it is not shorter
        if self.rank == 0:
            stalled = dist.barrier(group, async_op=True)
            self.assertRaisesRegex(cliq.DeadlineError, "rank 1", stalled.wait)
        self.meet("expired")
        self.assertRaisesRegex(cliq.DeadlineError, "rank 1", dist.barrier, group)

    @only_on_cpu
    @on_ranks(1)
    def test_a_receive_that_expires_is_withdrawn(self):
        group = dist.new_group(timeout=timedelta(seconds=2))
        late = group.recv([first := sample(0)], 0)
        self.assertRaisesRegex(cliq.DeadlineError, "no message came from rank 0 within 2 s", late.wait)
        group.send([sample(1)], 0).wait()
        group.recv([second := sample(0)], 0).wait()
        self.same([first, second], [sample(0), sample(1)])

    @on_ranks(2)
    def test_an_abort_from_another_thread(self):
        self.start()
        self.meet("started")
        if self.rank == 0:
            (timer := threading.Timer(0.05, dist.group.WORLD.abort)).start()
            self.assertRaisesRegex(cliq.AbortedError, "rank 0 aborted", dist.barrier)
            timer.join()
        self.meet("aborted")
        self.assertRaisesRegex(cliq.AbortedError, "rank 0 aborted", dist.all_reduce, dense(sample(0)))
        dist.distributed_c10d._abort_process_group()
