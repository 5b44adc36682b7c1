"""Turns tensors into the addresses, counts and codes that the library takes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from cliq._native import CODES, Comm, Request
from cliq.errors import ArgumentError

CPU = torch.device("cpu")
TYPES: dict[torch.dtype, int] = {
    torch.int8: CODES["i8"],
    torch.uint8: CODES["u8"],
    torch.int32: CODES["i32"],
    torch.uint32: CODES["u32"],
    torch.int64: CODES["i64"],
    torch.uint64: CODES["u64"],
    torch.float8_e4m3fn: CODES["f8e4m3"],
    torch.float8_e5m2: CODES["f8e5m2"],
    torch.float16: CODES["f16"],
    torch.bfloat16: CODES["bf16"],
    torch.float32: CODES["f32"],
    torch.float64: CODES["f64"],
}


def _by_number(**names: str) -> dict[int, int]:
    return {getattr(dist.ReduceOp, theirs).value: CODES[ours] for theirs, ours in names.items()}


_OPS = _by_number(
    SUM="sum", AVG="avg", PRODUCT="prod", MIN="min", MAX="max", BAND="band", BOR="bor", BXOR="bxor"
)
# PyTorch's bools are bytes of 0 or 1, so these are the logical operations, in a form that streams take too.
_BOOL_OPS = _by_number(SUM="max", PRODUCT="min", MIN="min", MAX="max", BAND="min", BOR="max", BXOR="bxor")
_COMPLEX_OPS = _by_number(SUM="sum", AVG="avg")
_SUM, _SUM_CODE = dist.ReduceOp.SUM, CODES["sum"]
_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)

# A method of Comm, and its arguments but the last, which says when.
Step = tuple[Callable[..., Request | None], tuple[Any, ...]]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are just the memory at its address."""
    return type(tensor) in _PLAIN_CLASSES and tensor.is_contiguous() and not tensor.is_neg()


def op_code(op: dist.ReduceOp) -> int | None:
    return _SUM_CODE if op == _SUM else _OPS.get(op.op.value)  # comparing takes less than half the time


def elements(tensor: torch.Tensor) -> tuple[int, int]:
    """The count and type with which to move a tensor. A type that the library lacks moves as bytes."""
    code = TYPES.get(tensor.dtype)
    return (tensor.numel(), code) if code else (tensor.nbytes, CODES["byte"])


def _with_factor(method: Callable[..., Request | None]) -> Callable[..., Request | None]:
    def scaled(comm: Comm, *arguments: Any) -> Request | None:
        *leading, factor, when = arguments
        op = comm.create_scaled_sum(factor)
        try:
            return method(comm, *leading, op, when)
        finally:
            comm.free_op(op)

    return scaled


class Call:
    """What one method of a group is to do. Nothing starts before all of it has been checked."""

    __slots__ = ("copies", "device", "kept", "results", "steps")

    def __init__(self, device: torch.device, results: Sequence[torch.Tensor]) -> None:
        self.device = device
        self.results = list(results)
        self.steps: list[Step] = []
        self.kept: list[torch.Tensor] = []  # what must live until the call is over
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # to and from, once the steps are done

    def add(self, method: Callable[..., Request | None], *arguments: Any) -> None:
        self.steps.append((method, arguments))

    def add_reduction(
        self,
        method: Callable[..., Request | None],
        source: int,
        target: int,
        like: torch.Tensor,
        op: dist.ReduceOp,
        *root: int,
    ) -> None:
        count, dtype = like.numel(), like.dtype
        code: float | None = op_code(op)
        if dtype is torch.bool:
            dtype, code = torch.uint8, _BOOL_OPS.get(op.op.value)
        elif dtype.is_complex:
            count, dtype, code = 2 * count, dtype.to_real(), _COMPLEX_OPS.get(op.op.value)
        elif not code and op == dist.ReduceOp.PREMUL_SUM:
            method, code = _with_factor(method), float(op.__getstate__()[1])
        if code is None or dtype not in TYPES:
            raise ArgumentError(f"cliq cannot reduce {like.dtype} with {op.op.name}")
        self.add(method, source, target, count, TYPES[dtype], *root, code)

    def copy_out(self) -> None:
        if self.copies:
            with torch.inference_mode():  # in which leaves and inference tensors can both be written
                for target, source in self.copies:
                    target.copy_(source)

    # ---- Each of these gives an address, of the tensors themselves or of a copy ----

    def reads(self, tensor: torch.Tensor) -> int:
        return self._address(tensor, is_read=True, is_written=False)

    def writes(self, tensor: torch.Tensor) -> int:
        return self._address(tensor, is_read=False, is_written=True)

    def updates(self, tensor: torch.Tensor) -> int:
        return self._address(tensor, is_read=True, is_written=True)

    def reads_packed(self, tensors: Sequence[torch.Tensor]) -> int:
        return self._pack(tensors, is_read=True, is_written=False)

    def writes_packed(self, tensors: Sequence[torch.Tensor]) -> int:
        return self._pack(tensors, is_read=False, is_written=True)

    def _keep(self, tensor: torch.Tensor) -> None:
        if tensor.device != self.device:
            raise ArgumentError(f"the call has tensors on both {self.device} and {tensor.device}")
        if tensor.layout is not torch.strided or tensor.is_quantized:
            raise ArgumentError("cliq takes no sparse or quantized tensors")
        self.kept.append(tensor)

    def _address(self, tensor: torch.Tensor, is_read: bool, is_written: bool) -> int:
        self._keep(tensor)
        if is_plain(tensor) and not tensor.is_conj():
            return int(tensor.data_ptr())
        return self._pack([tensor], is_read, is_written)

    def _pack(self, tensors: Sequence[torch.Tensor], is_read: bool, is_written: bool) -> int:
        counts = [tensor.numel() for tensor in tensors]
        packed = torch.empty(sum(counts), dtype=tensors[0].dtype, device=self.device)
        self.kept.append(packed)
        for tensor, block in zip(tensors, packed.split_with_sizes(counts), strict=True):
            self._keep(tensor)
            if is_read:
                block.view(tensor.shape).copy_(tensor.detach())
            if is_written:
                self.copies.append((tensor, block.view(tensor.shape)))
        return int(packed.data_ptr())
