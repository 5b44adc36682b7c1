"""usage: train.py nccl|gloo. Trains with DDP and with FSDP2, and compares each with one process."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(model, batches, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        (model(batch[share]) - batch[share].flip(-1)).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(batches[0])


def main(backend):
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layers = (torch.nn.Linear(32, 250), torch.nn.Tanh(), torch.nn.Linear(250, 32))
    model = torch.nn.Sequential(*layers).to(device)
    batches = torch.randn(10, 16, 32).to(device)
    wanted = train(copy.deepcopy(model), batches, slice(None))

    mesh = init_device_mesh(device.type, (size,))
    for wrap in (torch.nn.parallel.DistributedDataParallel, lambda module: fully_shard(module, mesh=mesh)):
        got = train(wrap(copy.deepcopy(model)), batches, slice(rank, None, size))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5)
        os.write(1, b"matches\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
