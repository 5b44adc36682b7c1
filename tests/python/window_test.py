"""Windows as tensors."""

import gc
import signal
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import DEVICE, TIMEOUT, Ranks, dense, die, on_ranks, sample, strided

import cliq
from cliq.torch import Window


class Windows(Ranks):
    @on_ranks(3)
    def test_ranks_reach_each_others_tensors(self):
        for dtype in (torch.float32, torch.bfloat16, torch.int16):
            window = Window((5, 3), dtype, DEVICE)
            self.assertEqual(window.tensor.device.type, DEVICE)
            self.same(window.tensor, torch.zeros(5, 3, dtype=dtype))
            dist.barrier()
            window.peer((self.rank + 1) % 3).copy_(dense(sample(self.rank, 5, dtype)))
            dist.barrier()
            self.same([window.peer((r + 1) % 3) for r in range(3)], [sample(r, 5, dtype) for r in range(3)])

    @on_ranks(2)
    def test_a_tensor_outlives_its_window_and_group(self):
        def mappings():
            return Path("/proc/self/maps").read_text().count("memfd:")

        before = mappings()
        tensor = Window((50_000, 3), device=DEVICE, group=(group := dist.new_group())).tensor
        dist.all_reduce(tensor.copy_(dense(sample(self.rank, 50_000))), group=group)
        dist.destroy_process_group(group)
        gc.collect()
        self.same(tensor, sample(0, 50_000) + sample(1, 50_000))
        if DEVICE == "cpu":
            self.assertGreater(mappings(), before)
            del tensor
            self.assertEqual(mappings(), before)

    @on_ranks(3)
    def test_puts_and_signals_round_a_ring(self):
        after, before = (self.rank + 1) % 3, (self.rank - 1) % 3
        window = Window((2, 4000, 3), device=DEVICE)
        for turn in range(20):
            first, second = (sample(100 * turn + 10 * self.rank + half, 4000) for half in range(2))
            window.put(dense(first), after)
            window.put(strided(second), after, offset=12000, signal=7)
            window.wait_signal(before, 7, TIMEOUT if turn % 2 else None)
            self.same(
                window.tensor, torch.stack([sample(100 * turn + 10 * before + h, 4000) for h in range(2)])
            )
            window.signal(before)
            window.wait_signal(after)
        window.get(out := strided(sample(0, 4000)), after, 12000)
        self.same(out, second)
        dist.barrier()
        window.put(dense(sample(self.rank, 1)), 0, 3 * self.rank)
        window.flush()
        dist.barrier()
        self.same(window.peer(0)[0, :3], torch.cat([sample(rank, 1) for rank in range(3)]))

    @on_ranks(2, killed=1)
    def test_a_signal_that_never_comes(self):
        window = Window((1,), device=DEVICE)
        with self.assertRaisesRegex(
            cliq.DeadlineError, f"no signal came from rank {1 - self.rank} on channel 3"
        ):
            window.wait_signal(1 - self.rank, 3, timedelta(milliseconds=10))
        self.meet("expired")
        if self.rank == 1:
            die()
        self.assertRaisesRegex(cliq.PeerError, "rank 1", window.wait_signal, 1, 0, TIMEOUT)

    @on_ranks(2)
    def test_long_waits_end_by_a_signal_an_interrupt_or_a_departure(self):
        window = Window((1,))
        if self.rank == 1:
            time.sleep(0.3)
            window.signal(0)
            self.meet("interrupted")
            return
        window.wait_signal(1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for wait, *arguments in ((window.wait_signal, 1, 5), (dist.recv, sample(0), 1)):
            with self.assertRaises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                wait(*arguments)
        self.meet("interrupted")
        self.assertRaisesRegex(cliq.PeerError, "rank 1", window.wait_signal, 1)

    @on_ranks(2)
    def test_bad_arguments(self):
        window, row = Window((2, 3), device=DEVICE), dense(sample(0, 1))
        for words, call, *arguments in (
            ("3 elements at 4 are not within 6", window.put, row, 0, 4),
            ("3 elements at -1", window.get, row, 0, -1),
            (
                "has torch.int32, but the window torch.float32",
                window.put,
                dense(sample(0, 1, torch.int32)),
                0,
            ),
            ("is 2", window.put, row, 2),
            ("channel", window.signal, 0, 1024),
            ("channel", window.put, row, 0, 0, -2),
            ("rank 2 is not in the group", window.peer, 2),
        ):
            self.assertRaisesRegex(cliq.ArgumentError, words, call, *arguments)
        self.assertRaises(cliq.MismatchError, Window, (100_000 * (self.rank + 1),), device=DEVICE)
