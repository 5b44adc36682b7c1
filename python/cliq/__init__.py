"""Shared memory and collectives for CPU and GPU ranks. For PyTorch, import cliq.torch."""

from cliq import _native
from cliq.errors import AbortedError, ArgumentError, DeadlineError, Error, MismatchError, PeerError

__all__ = [
    "AbortedError",
    "ArgumentError",
    "DeadlineError",
    "Error",
    "MismatchError",
    "PeerError",
    "create_id",
]
__version__ = _native.VERSION


def create_id(*, across_hosts: bool = False) -> bytes:
    """Names a group that is yet to be joined. The 128 bytes hold its secret: show them only to its ranks.

    With `across_hosts`, this process listens on a TCP port, and must live until all ranks have joined.
    """
    return _native.create_id(across_hosts)
