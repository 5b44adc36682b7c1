"""PyTorch's ways to train in parallel, each against the same steps in one process."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import DEVICE, Ranks, die, on_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STEPS = 6
BATCH = 24


def make_model(seed=0):
    torch.manual_seed(seed)
    # The odd sizes make FSDP pad its shards.
    layers = nn.Linear(13, 48), nn.Tanh(), nn.Linear(48, 21), nn.Tanh(), nn.Linear(21, 5)
    return nn.Sequential(*layers).double().to(DEVICE)


def train(model, share=0, shares=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    generator = torch.Generator().manual_seed(1)
    for _ in range(STEPS):
        batch = torch.randn(BATCH, 13, generator=generator).double().chunk(shares)[share].to(DEVICE)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch), batch[:, :5].sin()).backward()
        optimizer.step()
    return model


def weights(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def split_tensors(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def shard_layers(model, mesh):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


class Training(Ranks):
    def matches_one_process(self, model):
        found = weights(model)
        torch.testing.assert_close(found, weights(train(make_model())), rtol=0, atol=1e-12)
        for after, before in zip(found, weights(make_model()), strict=True):
            self.assertGreater((after - before).abs().max(), 1e-3)

    @on_ranks(2, 4)
    def test_ddp(self):
        for options, hook in (
            ({}, None),
            ({"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}, None),
            ({"find_unused_parameters": True}, None),
            ({"static_graph": True}, None),
            ({}, allreduce_hook),
        ):
            model = DistributedDataParallel(make_model(seed=self.rank), **options)  # all get rank 0's weights
            if hook:
                model.register_comm_hook(None, hook)
            self.matches_one_process(train(model, self.rank, self.size))

    @on_ranks(2, killed=1)
    def test_ddp_reports_a_dead_peer(self):
        model = train(DistributedDataParallel(make_model()))
        dist.barrier()
        self.meet("trained")
        if self.rank == 1:
            die()
        with self.assertRaisesRegex(RuntimeError, "rank 1 died"):
            train(model)
            dist.barrier()

    @on_ranks(2, 4)
    def test_fsdp2(self):
        model = shard_layers(make_model(), init_device_mesh(DEVICE, (self.size,)))
        self.assertEqual(model[0].weight.to_local().shape, (48 // self.size, 13))
        self.matches_one_process(train(model, self.rank, self.size))

        checkpoint.async_save(model.state_dict(), checkpoint_id=f"{self.folder}/saved").result()
        checkpoint.load((restored := make_model(seed=7)).state_dict(), checkpoint_id=f"{self.folder}/saved")
        self.matches_one_process(restored)

    @on_ranks(2, 4)
    def test_tensor_parallelism(self):
        mesh = init_device_mesh(DEVICE, (self.size,))
        model = split_tensors(make_model(), mesh)
        self.assertEqual(model[2].weight.to_local().shape, (21, 48 // self.size))
        self.matches_one_process(train(model))

        whole = torch.arange(8.0 * 12).view(8, 12)
        columns = distribute_tensor(whole.to(DEVICE), mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
        self.same(columns.to_local(), whole.chunk(self.size, 1)[self.rank])
        self.same(columns.redistribute(mesh, [Replicate()]).to_local(), whole)

    @on_ranks(4)
    def test_fsdp2_with_tensor_parallelism(self):
        mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "tensor"))
        model = shard_layers(split_tensors(make_model(), mesh["tensor"]), mesh["data"])
        self.matches_one_process(train(model, mesh["data"].get_local_rank(), 2))
