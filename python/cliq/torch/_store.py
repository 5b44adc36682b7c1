"""An all-gather through PyTorch's store.

A store outlives groups, and under torchrun even restarts, so it may hold the keys of earlier meetings. Rank 0
therefore announces a random name for each. A rank answers under a name only if it can claim its place there,
and trusts only the result of a meeting in which it answered.
"""

import secrets
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from cliq.errors import DeadlineError


def allgather_through(store: dist.Store, rank: int, size: int, seconds: float, own: bytes) -> bytes:
    return _collect(store, size, seconds, own) if rank == 0 else _answer(store, rank, seconds, own)


def _tries(seconds: float, absent: Callable[[], str]) -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds:
        yield
        time.sleep(min(0.0005 + waited / 10, 0.1))
    raise DeadlineError(f"{absent()} did not reach the store within {seconds:g} s")


def _collect(store: dist.Store, size: int, seconds: float, own: bytes) -> bytes:
    meeting = f"cliq/{secrets.token_hex(8)}"
    keys = [f"{meeting}/{rank}" for rank in range(size)]
    store.set(keys[0], own)
    store.set("cliq/meeting", meeting)

    def absent() -> str:
        return ", ".join(f"rank {rank}" for rank, key in enumerate(keys) if not store.check([key]))

    for _ in _tries(seconds, absent):
        if store.check(keys):
            break
    records = b"".join(store.multi_get(keys))
    store.set(f"{meeting}/all", records)
    return records


def _answer(store: dist.Store, rank: int, seconds: float, own: bytes) -> bytes:
    seen, result = "", ""

    def absent() -> str:
        return "another rank" if result else "rank 0"

    for _ in _tries(seconds, absent):
        # Read first: rank 0 announces its next meeting only after the result of this one.
        meeting = store.get("cliq/meeting").decode() if store.check(["cliq/meeting"]) else ""
        if result and store.check([result]):
            break
        if meeting != seen and store.add(f"{meeting}/claims/{rank}", 1) == 1:
            store.set(f"{meeting}/{rank}", own)
            result = f"{meeting}/all"
        seen = meeting
    return bytes(store.get(result))
