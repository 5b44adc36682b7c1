"""Importing this registers the "cliq" backend of torch.distributed, for CPU and CUDA tensors."""

from datetime import timedelta

import torch.distributed as dist

from cliq import _native
from cliq.torch._store import allgather_through
from cliq.torch.group import ProcessGroup
from cliq.torch.window import Window

__all__ = ["ProcessGroup", "Window", "join"]


def join(group_id: bytes, rank: int, size: int, timeout: timedelta = timedelta(minutes=10)) -> ProcessGroup:
    """Makes a group of the `size` processes that pass the same id, from cliq.create_id().

    It needs no store, launcher or default group.
    """
    seconds = _seconds(timeout)
    return ProcessGroup(_native.join(group_id, rank, size, seconds), seconds)


def _meet_at_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> ProcessGroup:
    seconds = _seconds(timeout)
    comm = _native.adopt(lambda own: allgather_through(store, rank, size, seconds, own), rank, size, seconds)
    return ProcessGroup(comm, seconds, store)


def _seconds(timeout: timedelta) -> float:
    if timeout <= timedelta(0):
        raise ValueError(f"the timeout is {timeout}, but must be positive")
    return timeout.total_seconds()


dist.Backend.register_backend("cliq", _meet_at_store, devices=["cpu", "cuda"])
