"""Memory that every rank of a group can reach, as tensors."""

import math
import sys
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from cliq import _native
from cliq.errors import ArgumentError, DeadlineError
from cliq.torch._call import CPU, Call
from cliq.torch.group import ProcessGroup

_ALL_RANKS = -1


class _Memory:
    """The window and its tensors each hold this, so the memory outlives them all."""

    def __init__(self, native: _native.Window, device: torch.device) -> None:
        self.native = native
        self._device = device

    def __del__(self) -> None:
        if sys.is_finalizing():
            return
        if self._device != CPU:
            torch.cuda.synchronize(self._device)  # kernels may still be using the tensors
        self.native.close()


class Window:
    """Gives each rank a zeroed `tensor`. All ranks make it together, with the same arguments.

    Offsets count elements of the flattened tensor. On a GPU, calls are queued on the current stream.
    """

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        group: dist.ProcessGroup | None = None,
    ) -> None:
        group = group or dist.group.WORLD
        if not isinstance(group, ProcessGroup):
            raise ArgumentError('a window needs a group of the "cliq" backend')
        like = torch.empty(0, dtype=dtype, device=device)
        self._shape = torch.empty(shape, device="meta").shape  # which checks it
        self._dtype, self._device, self._router = dtype, like.device, group.router
        self._bytes = math.prod(self._shape) * like.itemsize
        comm, _ = self._router.place(like.device)
        self._memory = _Memory(comm.create_window(self._bytes, like.is_cuda), like.device)
        self.tensor = self.peer(group.rank())

    def peer(self, rank: int) -> Tensor:
        """That rank's tensor itself, to load from and store to."""
        gpu = -1 if self._device.index is None else self._device.index
        capsule = self._memory.native.export(rank, gpu, self._memory)
        if capsule is None:
            raise ArgumentError(f"rank {rank} is not in the group, or its memory cannot be mapped here")
        return torch.from_dlpack(capsule)[: self._bytes].view(self._dtype).view(self._shape)

    def put(self, source: Tensor, rank: int, offset: int = 0, signal: int | None = None) -> None:
        """Copies into that rank's tensor, and then signals it on the channel `signal`, if one is given."""
        call, where = Call(self._device, []), (source.nbytes, rank, self._locate(source, offset))
        if signal is None:
            self._memory.native.put(call.reads(source), *where, self._when())
        else:
            self._memory.native.put_signal(call.reads(source), *where, signal, self._when())

    def get(self, target: Tensor, rank: int, offset: int = 0) -> None:
        """Copies from that rank's tensor."""
        call, where = Call(self._device, []), (target.nbytes, rank, self._locate(target, offset))
        self._memory.native.get(call.writes(target), *where, self._when())
        call.copy_out()

    def signal(self, rank: int, channel: int = 0) -> None:
        """Ends one of that rank's waits on the channel, once this rank's puts to it are visible."""
        self._memory.native.put_signal(0, 0, rank, 0, channel, self._when())

    def wait_signal(self, rank: int, channel: int = 0, timeout: timedelta | None = None) -> None:
        """Takes that rank's next signal. On a GPU the stream waits for it, or with a timeout the host."""
        native = self._memory.native
        if timeout is not None:
            if not native.take_signal(rank, channel, seconds := max(timeout.total_seconds(), 0)):
                raise DeadlineError(
                    f"no signal came from rank {rank} on channel {channel} within {seconds:g} s"
                )
        elif self._device != CPU:
            native.wait_signal(rank, channel, self._when())
        elif not native.take_signal(rank, channel, 0.1):
            # A long wait is left to the background, so that Ctrl-C can end it.
            request = native.wait_signal(rank, channel, _native.BACKGROUND)
            assert request
            request.wait(math.inf)

    def flush(self) -> None:
        """Makes this rank's puts visible at their targets."""
        self._memory.native.flush(_ALL_RANKS, self._when())

    def _when(self) -> int | None:
        return self._router.place(self._device)[1]

    def _locate(self, tensor: Tensor, offset: int) -> int:
        if tensor.dtype != self._dtype:
            raise ArgumentError(f"the tensor has {tensor.dtype}, but the window {self._dtype}")
        if not 0 <= offset <= self._shape.numel() - tensor.numel():
            raise ArgumentError(f"{tensor.numel()} elements at {offset} are not within {self._shape.numel()}")
        return offset * int(tensor.itemsize)
