"""torch.distributed's calls, in terms of cliq's."""

import math
import warnings
from array import array
from collections.abc import Iterable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cliq._native import Comm
from cliq.errors import ArgumentError
from cliq.torch._call import CPU, TYPES, Call, elements, is_plain, op_code
from cliq.torch._router import ANY_SOURCE, Router
from cliq.torch._streams import current_stream
from cliq.torch._work import DONE, Progress, Work

Tensors = Sequence[Tensor]
Options = Any  # PyTorch has a class for each call; these are the fields that they share
_DEFAULTS = SimpleNamespace(asyncOp=True, rootRank=0, reduceOp=dist.ReduceOp(dist.ReduceOp.SUM))


def _require_counts(tensors: Tensors, like: Tensor, counts: Sequence[int]) -> None:
    """The library sees only addresses, so a short tensor must be caught here."""
    found = [tensor.numel() for tensor in tensors]
    if found != list(counts):
        raise ArgumentError(f"the call needs tensors of {list(counts)} elements, but got {found}")
    _require_type(tensors, like)


def _require_type(tensors: Tensors, like: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != like.dtype:
            raise ArgumentError(f"the call has tensors of both {like.dtype} and {tensor.dtype}")


def _spell_out(tensors: Tensors, opts: Options) -> tuple[Tensors, Options]:
    """For the short forms allreduce(tensor, op) and broadcast(tensor, root)."""
    if isinstance(opts, int):
        opts = SimpleNamespace(asyncOp=True, rootRank=opts)
    elif isinstance(opts, dist.ReduceOp):  # its constants count as instances
        opts = SimpleNamespace(asyncOp=True, reduceOp=opts if hasattr(opts, "op") else dist.ReduceOp(opts))
    return [tensors] if isinstance(tensors, Tensor) else tensors, opts


def _packed(counts: Iterable[int], like: Tensor) -> bytes:
    scale = 1 if like.dtype in TYPES else like.itemsize
    return array("Q", [count * scale for count in counts]).tobytes()


class ProcessGroup(dist.ProcessGroup):
    """Python's callers reach these methods directly, without PyTorch's dispatcher."""

    def __init__(self, comm: Comm, timeout: float, store: dist.Store | None = None) -> None:
        rank, size = comm.rank_and_size()
        super().__init__(rank, size)
        self.router = Router(comm, rank, timeout)
        self._rank, self._size, self._timeout, self._store = rank, size, timeout, store
        self._name = self._description = ""
        self._batch: list[Progress] | None = None

    def _issue(self, call: Call, opts: Options) -> Work:
        if opts.asyncOp:
            return self._as_work(self.router.start(call))
        self.router.run(call)
        return DONE

    def _as_work(self, progress: Progress) -> Work:
        if self._batch is not None:
            self._batch.append(progress)
        return Work((progress,))

    def _require_block_for_each(self, tensors: Tensors, own: Tensor) -> list[int]:
        """Gives the blocks' counts, which may differ."""
        counts = [tensor.numel() for tensor in tensors]
        if len(counts) != self._size:
            raise ArgumentError(f"the list has {len(counts)} tensors, but the group has {self._size} ranks")
        _require_counts([own], tensors[0], [counts[self._rank]])
        _require_type(tensors, own)
        return counts

    # ---- Reductions ----

    def allreduce(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        if type(opts) is not dist.AllreduceOptions or type(tensors) is not list:
            tensors, opts = _spell_out(tensors, opts)
        (tensor,) = tensors
        # The commonest call has a short way, on which it makes no object.
        if not opts.asyncOp and (code := TYPES.get(tensor.dtype)) and (op := op_code(opts.reduceOp)):
            if tensor.is_cpu and is_plain(tensor):
                address = tensor.data_ptr()
                self.router.host.allreduce(address, address, tensor.numel(), code, op, None)
                return DONE
            lane = self.router.collectives
            if lane and lane.comm and tensor.device == lane.device and is_plain(tensor):
                address, stream = tensor.data_ptr(), current_stream(lane.device.index)
                lane.comm.allreduce(address, address, tensor.numel(), code, op, stream)
                return DONE
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        call = Call(tensors[0].device, tensors)
        for tensor in tensors:
            address = call.updates(tensor)
            call.add_reduction(Comm.allreduce, address, address, tensor, opts.reduceOp)
        return self._issue(call, opts)

    def allreduce_rmsnorm(self, tensor: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        """In place: residual += the sum of all ranks' tensor; tensor = rms_norm(residual) * weight."""
        width = tensor.shape[-1]
        _require_counts([residual, weight], tensor, [tensor.numel(), width])
        call = Call(tensor.device, [])
        address, rows = call.updates(tensor), math.prod(tensor.shape[:-1])
        buffers = address, address, call.updates(residual), call.reads(weight)
        call.add(Comm.allreduce_rmsnorm, *buffers, rows, width, elements(tensor)[1], epsilon)
        self.router.run(call)

    def reduce(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        (tensor,) = tensors
        call = Call(tensor.device, tensors)
        is_root = opts.rootRank == self._rank
        source = call.updates(tensor) if is_root else call.reads(tensor)
        call.add_reduction(
            Comm.reduce, source, source if is_root else 0, tensor, opts.reduceOp, opts.rootRank
        )
        return self._issue(call, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = _DEFAULTS) -> Work:
        (output,), (blocks,) = outputs, inputs
        is_even = len(set(self._require_block_for_each(blocks, output))) == 1
        call = Call(output.device, outputs)
        target = call.writes(output)
        if is_even:
            call.add_reduction(Comm.reduce_scatter, call.reads_packed(blocks), target, output, opts.reduceOp)
        for root, block in enumerate(() if is_even else blocks):
            result = target if root == self._rank else 0
            call.add_reduction(Comm.reduce, call.reads(block), result, block, opts.reduceOp, root)
        return self._issue(call, opts)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Options = _DEFAULTS) -> Work:
        return self.reduce_scatter_single_coalesced([output], [source], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = _DEFAULTS
    ) -> Work:
        call = Call(outputs[0].device, outputs)
        for output, source in zip(outputs, inputs, strict=True):
            _require_counts([source], output, [output.numel() * self._size])
            call.add_reduction(
                Comm.reduce_scatter, call.reads(source), call.writes(output), output, opts.reduceOp
            )
        return self._issue(call, opts)

    # ---- Collectives that only move data ----

    def broadcast(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        tensors, opts = _spell_out(tensors, opts)
        (tensor,) = tensors
        call = Call(tensor.device, tensors)
        address = call.reads(tensor) if opts.rootRank == self._rank else call.writes(tensor)
        call.add(Comm.broadcast, address, *elements(tensor), opts.rootRank)
        return self._issue(call, opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        call = Call(inputs[0].device, [block for blocks in outputs for block in blocks])
        for blocks, source in zip(outputs, inputs, strict=True):
            counts = self._require_block_for_each(blocks, source)
            buffers, (count, code) = (call.reads(source), call.writes_packed(blocks)), elements(source)
            if len(set(counts)) == 1:
                call.add(Comm.allgather, *buffers, count, code)
            else:
                call.add(Comm.allgatherv, *buffers, _packed(counts, source), code)
        return self._issue(call, opts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = _DEFAULTS
    ) -> Work:
        return self.allgather(list(zip(*outputs, strict=True)), inputs, opts)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Options = _DEFAULTS) -> Work:
        return self.all_gather_single_coalesced([output], [source], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Options = _DEFAULTS
    ) -> Work:
        call = Call(outputs[0].device, outputs)
        for output, source in zip(outputs, inputs, strict=True):
            _require_counts([output], source, [source.numel() * self._size])
            call.add(Comm.allgather, call.reads(source), call.writes(output), *elements(source))
        return self._issue(call, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        (source,) = inputs
        blocks = outputs[0] if opts.rootRank == self._rank else []
        call, target = Call(source.device, blocks), 0
        if opts.rootRank == self._rank:
            _require_counts(blocks, source, [source.numel()] * self._size)
            target = call.writes_packed(blocks)
        call.add(Comm.gather, call.reads(source), target, *elements(source), opts.rootRank)
        return self._issue(call, opts)

    def gather_single(self, output: Tensor, source: Tensor, opts: Options = _DEFAULTS) -> Work:
        call, target = Call(source.device, [output]), 0
        if opts.rootRank == self._rank:
            _require_counts([output], source, [source.numel() * self._size])
            target = call.writes(output)
        call.add(Comm.gather, call.reads(source), target, *elements(source), opts.rootRank)
        return self._issue(call, opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Options = _DEFAULTS) -> Work:
        (output,) = outputs
        call, source = Call(output.device, outputs), 0
        if opts.rootRank == self._rank:
            _require_counts(inputs[0], output, [output.numel()] * self._size)
            source = call.reads_packed(inputs[0])
        call.add(Comm.scatter, source, call.writes(output), *elements(output), opts.rootRank)
        return self._issue(call, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        like = inputs[self._rank] if len(inputs) == self._size else inputs[0]
        sent = _packed(self._require_block_for_each(inputs, like), like)
        received = _packed(self._require_block_for_each(outputs, like), like)
        call = Call(like.device, outputs)
        source, target = call.reads_packed(inputs), call.writes_packed(outputs)
        call.add(Comm.alltoallv, source, sent, target, received, elements(like)[1])
        return self._issue(call, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_rows: Sequence[int],
        source_rows: Sequence[int],
        opts: Options = _DEFAULTS,
    ) -> Work:
        sent, received = self._split(source, source_rows), self._split(output, output_rows)
        call, (count, code) = Call(output.device, [output]), elements(source)
        reading, writing = call.reads(source), call.writes(output)
        if output_rows or source_rows:
            _require_type([output], source)
            call.add(Comm.alltoallv, reading, sent, writing, received, code)
        else:
            _require_counts([output], source, [source.numel()])
            call.add(Comm.alltoall, reading, writing, count // self._size, code)
        return self._issue(call, opts)

    def _split(self, tensor: Tensor, rows: Sequence[int]) -> bytes:
        shares = rows or [len(tensor) // self._size] * self._size
        if len(shares) != self._size or sum(shares) != len(tensor) or min(shares) < 0:
            raise ArgumentError(
                f"{len(tensor)} rows cannot go to {self._size} ranks as {rows or 'equal parts'}"
            )
        width = math.prod(tensor.shape[1:])
        return _packed([share * width for share in shares], tensor)

    def barrier(self, opts: Options = _DEFAULTS) -> Work:
        """As with NCCL, this rank's work on the GPU ends first."""
        self.router.synchronize()
        call = Call(CPU, [])
        call.add(Comm.barrier)
        return self._issue(call, opts)

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    # ---- Messages ----

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        (tensor,) = tensors
        return self._as_work(self.router.send(tensor, peer, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        (tensor,) = tensors
        return self._as_work(self.router.receive(tensor, peer, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, ANY_SOURCE, tag)

    # ---- Coalescing: no message waits behind another, so a batch need only collect its calls ----

    def start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def end_coalescing(self, device: torch.device) -> Work:
        batch, self._batch = self._batch, None
        return Work(batch or ())

    # ---- The group's life ----

    def synchronize(self) -> None:
        """Waits for the current stream and for the collectives on the GPU, and raises the group's fault."""
        self.router.synchronize()

    def without(self, ranks: Sequence[int] = ()) -> "ProcessGroup":
        """A new group of the living ranks that are not listed, which all call this, even after a fault."""
        rest = self.router.host.shrink(array("i", ranks).tobytes(), len(ranks))
        return ProcessGroup(rest, self._timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        warnings.warn("a cliq group keeps the timeout with which it was made", stacklevel=3)

    def abort(self) -> None:
        self.router.abort("the process group was aborted")

    def shutdown(self) -> None:
        self.router.close()

    # ---- What PyTorch would otherwise ask of a backend inside the group ----

    supports_coalescing = supports_splitting = supports_shrinking = False

    @property
    def _device_types(self) -> list[torch.device]:
        # While PyTorch sets a group up, it takes any device as a sign of a backend for its flight recorder.
        return [CPU, torch.device("cuda")] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        return self

    def get_group_store(self) -> dist.Store | None:
        return self._store

    def getBackendName(self) -> str:
        return "cliq"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    # ---- The other names by which some versions of PyTorch call these ----

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    recvAnysource = recv_anysource
    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing
    _get_backend_name = getBackendName
