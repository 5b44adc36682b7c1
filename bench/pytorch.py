"""Times the "cliq" backend beside Gloo, from Python, on two processes. Each result is checked.

The backends take turns within each round, and a figure is the median of the rounds, on the slower rank.
"""

import argparse
import ctypes
import json
import os
import statistics
import struct
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import cliq.torch
from cliq import _native

RANKS = 2
PARTS = ("binding", "allreduce", "ddp", "gpt2")
SIZES = (8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
Timer = Callable[[], float]
Case = tuple[str, dict[str, Timer]]  # a name, and for each contender what gives the seconds of one round
Groups = dict[str, dist.ProcessGroup]


def require(is_right: bool, what: str) -> None:
    if not is_right:
        sys.exit(f"wrong result from {what}")


def seconds_for(work: Callable[[], object]) -> float:
    """The default group's barrier also waits for the GPU."""
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


# ---- The binding ----


def binding(options: argparse.Namespace, groups: Groups) -> Iterator[Case]:
    """An all-reduce of one rank, in which the library has nearly nothing to do."""

    class When(ctypes.Structure):
        _fields_ = (("kind", ctypes.c_uint32), ("flags", ctypes.c_uint32), ("arg", ctypes.c_void_p))

    library, group_id, handle = ctypes.CDLL(_native.__file__), cliq.create_id(), ctypes.c_void_p()
    without_gpu = struct.pack("NdiIN", 32, 0, -1, 0, 0)  # a cliq_options
    require(library.cliq_comm_create(group_id, 0, 1, without_gpu, ctypes.byref(handle)) == 0, "ctypes")
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.cliq_allreduce.argtypes = pointer, pointer, pointer, ctypes.c_size_t, number, number, When
    comm, tensor = _native.join(cliq.create_id(), 0, 1, 60), torch.ones(2)
    arguments = tensor.data_ptr(), tensor.data_ptr(), 2, _native.CODES["f32"], _native.CODES["sum"]
    calls = {
        "cliq": partial(comm.allreduce, *arguments, None),
        "ctypes": partial(library.cliq_allreduce, handle, *arguments, When()),
    }
    require(not any(call() for call in calls.values()), "the bindings")

    def mean(call: Callable[[], object]) -> float:
        return timeit.timeit(call, number=10000) / 10000

    yield "one call through the binding", {name: partial(mean, call) for name, call in calls.items()}
    comm.close()
    library.cliq_comm_free(handle)


# ---- All-reduce ----


def inputs_and_sum(size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    pattern = torch.arange(size // 4, device=device).remainder(5).float()
    return pattern + dist.get_rank(), pattern * RANKS + sum(range(RANKS))


def allreduce_on_cpu(group: dist.ProcessGroup, size: int) -> float:
    """As in real programs, a rank writes its input and reads its output between calls."""
    own, wanted = inputs_and_sum(size, "cpu")
    tensor, times = own.clone(), []
    for _ in range(min(max((32 << 20) // size, 3), 50)):
        tensor.copy_(own)
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor, group=group)
        times.append(time.perf_counter() - start)
        require(torch.equal(tensor, wanted), group.name())
    return statistics.median(times)


def allreduce_on_gpu(group: dist.ProcessGroup, size: int, computes: bool) -> float:
    own, wanted = inputs_and_sum(size, "cuda")
    tensors = [own.clone() for _ in range(min(max((512 << 20) // size, 3), 100))]

    def work() -> None:
        for tensor in tensors:
            if computes:
                own[:1].add_(1)
            dist.all_reduce(tensor, group=group)

    seconds = seconds_for(work)
    require(all(torch.equal(tensor, wanted) for tensor in tensors), group.name())
    return seconds / len(tensors)


def allreduce(options: argparse.Namespace, groups: Groups) -> Iterator[Case]:
    ways: dict[str, Callable[[dist.ProcessGroup, int], float]] = {"": allreduce_on_cpu}
    if options.device == "cuda":
        ways = {
            ", back to back": partial(allreduce_on_gpu, computes=False),
            ", a kernel between": partial(allreduce_on_gpu, computes=True),
        }
    for label, way in ways.items():
        for size in options.sizes:
            yield (
                f"all_reduce of {size} B{label}",
                {name: partial(way, g, size) for name, g in groups.items()},
            )


# ---- Whole programs ----


def ddp(options: argparse.Namespace, groups: Groups) -> Iterator[Case]:
    def prepare(group: dist.ProcessGroup, width: int) -> tuple[nn.Module, Timer]:
        torch.manual_seed(0)
        layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh())]
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers).to(options.device), process_group=group
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batch = torch.randn(RANKS, 32, width)[dist.get_rank()].to(options.device)

        def steps() -> None:
            for _ in range(5):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()

        return model, lambda: seconds_for(steps) / 5

    for width in (128, 1024):
        runs = {name: prepare(group, width) for name, group in groups.items()}
        yield (
            f"DDP step, 4 layers of {width}, 32 samples a rank",
            {name: run[1] for name, run in runs.items()},
        )
        torch.testing.assert_close(*(model.state_dict() for model, _ in runs.values()))


def gpt2(options: argparse.Namespace, groups: Groups) -> Iterator[Case]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "python"))
    model = None
    try:
        from gpt2 import MODEL, Model, find_model

        model = Model(find_model(options.model or MODEL), torch.device(options.device), groups["cliq"])
    except (ImportError, OSError) as error:  # a cluster's nodes often cannot reach the hub
        if options.model:
            raise
        print(f"Leaving out GPT-2: {str(error).splitlines()[0]}; name a copy with --model", file=sys.stderr)
    all_have_it = torch.tensor([int(model is not None)], device=options.device)
    dist.all_reduce(all_have_it, dist.ReduceOp.MIN)
    if model is None or not all_have_it.item():
        return
    wanted = model.generate([1], options.tokens)

    def generate(group: dist.ProcessGroup) -> float:
        model.group = group
        with torch.inference_mode():
            seconds = seconds_for(
                lambda: require(model.generate([1], options.tokens) == wanted, group.name())
            )
        return seconds / len(wanted)

    yield "GPT-2 token", {name: partial(generate, group) for name, group in groups.items()}


# ---- Running them ----


def measure(timers: dict[str, Timer], rounds: int) -> dict[str, float]:
    times = torch.tensor([[timer() * 1e6 for timer in timers.values()] for _ in range(1 + rounds)])
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(timers, times[1:].quantile(0.5, 0).tolist(), strict=True))


def describe(row: dict[str, Any]) -> str:
    (_, ours), (peer, theirs) = row["microseconds"].items()
    rates = f"  ({1e6 / ours:.1f} and {1e6 / theirs:.1f} a second)" if "token" in row["case"] else ""
    return f"{row['case']:<48} cliq {ours:10.2f} us  {peer:>6} {theirs:10.2f} us {theirs / ours:7.1f}x{rates}"


def be_rank(rank: int, store: str, options: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    if options.bind and (share := len(cores) // RANKS):
        os.sched_setaffinity(0, cores[rank * share :][:share])
    if options.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("cliq", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    groups = {"cliq": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    dist.all_reduce(torch.zeros(1, device=options.device))  # so that the group knows its device
    for part in options.parts:
        for case, timers in globals()[part](options, groups):
            row = {"case": case, "microseconds": measure(timers, options.rounds)}
            if rank == 0:
                print(json.dumps(row) if options.json else describe(row), flush=True)
    dist.destroy_process_group()


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--sizes", nargs="+", type=positive, default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--model", help="as for examples/python/gpt2.py")
    parser.add_argument("--tokens", type=positive, default=32)
    parser.add_argument(
        "--bind", action="store_true", help="give each rank its own cores; on few, Gloo suffers"
    )
    parser.add_argument("--json", action="store_true", help="print an object on each line")
    options = parser.parse_args()
    if any(size % 4 for size in options.sizes):
        parser.error("--sizes must be multiples of 4")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            be_rank, (f"{folder}/store", options), RANKS, start_method="fork"
        )


if __name__ == "__main__":
    main()
