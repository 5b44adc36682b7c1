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
from datetime import timedelta

import torch
import torch._dynamo  # or each rank would spend seconds on it
import torch.distributed as dist
from support.commands import Case

import cliq.torch  # noqa: F401

DEVICE = sys.argv.pop(1)
TIMEOUT = timedelta(seconds=90)
torch.set_num_threads(1)  # a pool of threads would not survive the fork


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


def on_ranks(*sizes, killed=None, init=True):
    """Each rank has self.rank, self.size and self.store; and with `init`, the default group."""

    def be_rank(self, test, path, rank, size):
        self.rank, self.size, self.store = rank, size, dist.FileStore(path, -1)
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
                    pids = [fork(be_rank, self, test, f"{self.folder}/store", r, size) for r in range(size)]
                    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
                self.assertEqual(codes, [-signal.SIGKILL if rank == killed else 0 for rank in range(size)])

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
            self.assertEqual(len(found), len(wanted))
            for one, other in zip(found, wanted):
                self.same(one, other)
        else:
            self.assertEqual(found.dtype, wanted.dtype)
            self.assertTrue(torch.equal(found.cpu(), wanted), f"found {found}, wanted {wanted}")

    def meet(self, name):
        """Waits for all ranks, without cliq."""
        self.store.set(f"{name}/{self.rank}", "")
        self.store.wait([f"{name}/{rank}" for rank in range(self.size)], TIMEOUT)
