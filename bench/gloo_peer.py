"""Times Gloo on GPU tensors the way that `cliq bench` times cliq. Runs as each rank under `cliq run`.

usage: gloo_peer.py STORE_FILE ROUNDS BYTES...
"""

from __future__ import annotations

import json
import os
import statistics
import sys

import torch
import torch.distributed as dist

SCENARIOS = {"gpu-plain-back-to-back": False, "gpu-plain-kernel-between": True}


def time_batch(size: int, calls: int, computes: bool) -> float:
    """Returns rank 0's microseconds per call, having checked every result."""
    ranks = dist.get_world_size()
    keeps_time = dist.get_rank() == 0
    pattern = torch.arange(size // 4, device="cuda").remainder(5).float()
    tensors = [pattern + dist.get_rank() for _ in range(calls + 1)]
    scratch = torch.zeros(32, device="cuda")
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    dist.barrier()
    for index, tensor in enumerate(tensors):
        if index == 1 and keeps_time:  # the first call brings the ranks into step
            start.record()
        if computes:
            scratch += 1
        dist.all_reduce(tensor)
    if keeps_time:
        stop.record()
    torch.cuda.synchronize()
    wanted = pattern * ranks + ranks * (ranks - 1) // 2
    if not all(torch.equal(tensor, wanted) for tensor in tensors):
        sys.exit(f"wrong result from Gloo at {size} bytes")
    time = torch.tensor([start.elapsed_time(stop) * 1e3 / calls if keeps_time else 0.0])
    dist.all_reduce(time, dist.ReduceOp.MAX)
    return float(time)


def main() -> None:
    store, rounds, *sizes = sys.argv[1:]
    rank, ranks = int(os.environ["CLIQ_RANK"]), int(os.environ["CLIQ_SIZE"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    rows = []
    for scenario, computes in SCENARIOS.items():
        for size in map(int, sizes):
            calls = min(max(int(10000 / time_batch(size, 1, computes)), 2), 100)
            median = statistics.median(time_batch(size, calls, computes) for _ in range(int(rounds)))
            rows.append(
                {"collective": "allreduce", "scenario": scenario, "bytes": size, "peer_median_us": median}
            )
    if rank == 0:
        print(json.dumps({"peer": f"Gloo (PyTorch {torch.__version__.partition('+')[0]})", "rows": rows}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
