"""Runs a test method on several ranks. They are forked, so that a suite imports PyTorch only once.

This process never touches the GPU, and runs no backward pass: neither would survive the fork.
"""

import faulthandler
import functools
import os
import signal
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from support.commands import Case

import cliq.torch  # noqa: F401

IS_MOCKED = sys.argv[1] == "stand-in"
DEVICE = sys.argv.pop(1).replace("stand-in", "cuda")
if IS_MOCKED:
    import mock_cuda
else:
    import torch._dynamo  # or each rank would spend seconds on it
needs_real_tensors = unittest.skipIf(IS_MOCKED, "it computes on the device")
TIMEOUT = timedelta(seconds=90)
torch.set_num_threads(1)  # a pool of threads would not survive the fork


def sample(seed, rows=5, dtype=torch.float32):
    """Small whole numbers, which every type holds and reduces exactly."""
    return torch.randint(5, (rows, 3), generator=torch.Generator().manual_seed(seed)).to(dtype)


def dense(tensor):
    return tensor.to(DEVICE, copy=True)


def strided(tensor):
    return dense(torch.stack([tensor, tensor], -1))[..., 1]


def fork(function, *arguments):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    try:
        faulthandler.dump_traceback_later(2 * TIMEOUT.total_seconds(), exit=True)
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def see_out(case, ranks, killed):
    try:
        while ranks:
            pid, status = os.wait()
            if (rank := ranks.pop(pid, None)) is not None:
                wanted = -signal.SIGKILL if rank == killed else 0
                case.assertEqual(os.waitstatus_to_exitcode(status), wanted, f"the exit code of rank {rank}")
    finally:
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def on_ranks(*sizes, killed=None, init=True):
    """Each rank has self.rank, self.size and self.store; and with `init`, the default group."""

    def be_rank(self, test, path, rank, size):
        self.rank, self.size, self.store = rank, size, dist.FileStore(path, -1)
        if IS_MOCKED:
            mock_cuda.install()
        if DEVICE == "cuda":
            torch.cuda.set_device(rank % torch.cuda.device_count())
        if init:
            self.init()
        test(self)
        if dist.is_initialized():
            dist.destroy_process_group()

    def decorate(test):
        @functools.wraps(test)
        def run(self):
            for size in sizes:
                with tempfile.TemporaryDirectory() as self.folder:
                    path = f"{self.folder}/store"
                    see_out(self, {fork(be_rank, self, test, path, r, size): r for r in range(size)}, killed)

        return run

    return decorate


class Ranks(Case):
    def init(self, timeout=TIMEOUT, **options):
        dist.init_process_group(
            "cliq", store=self.store, rank=self.rank, world_size=self.size, timeout=timeout, **options
        )

    def same(self, found, wanted):
        """`wanted` is on the CPU."""
        if isinstance(wanted, list):
            for one, other in zip(found, wanted, strict=True):
                self.same(one, other)
        else:
            self.assertEqual(found.dtype, wanted.dtype)
            if not torch.equal(found.cpu(), wanted):
                self.fail(f"found {found.cpu()}, wanted {wanted}")

    def meet(self, name):
        """Waits for all ranks, without cliq."""
        self.store.set(f"{name}/{self.rank}", "")
        self.store.wait([f"{name}/{rank}" for rank in range(self.size)], TIMEOUT)
