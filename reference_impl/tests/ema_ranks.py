"""Runs on real Gloo ranks. As a script, it writes what each rank saw to FOLDER/RANK.json."""

import datetime
import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader

import mlconform_reference.pipeline as ds
from mlconform_reference import ema


class SumsItsLoss(ema.Hook):
    total = 0.0

    def after_batch(self, runner):
        self.total += runner.loss.item()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def loader(rank):
    return DataLoader(range(8), 4, shuffle=True, generator=torch.Generator().manual_seed(rank))


def pipeline(rank):
    rows = ds.GeneratorDataset([(n,) for n in range(16)], ["x"], num_shards=2, shard_id=rank)
    return rows.batch(4)


def train(folder, epochs, *, data=loader, ddp=True, zero=False, saves=True, resumes=True):
    rank, model, draws = dist.get_rank(), network(), []
    wrapped = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if ddp else model
    torch.manual_seed(100 + rank)
    ds.config.set_seed(rank)

    def loss(model, batch):
        draws.append(np.random.rand() + random.random() + torch.rand(()).item())
        inputs = torch.tensor(np.asarray(batch), dtype=torch.float32).reshape(-1, 1)
        return (model(inputs * draws[-1]) - 1).square().mean()

    optimizer = (
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        if zero
        else torch.optim.Adam(model.parameters(), 0.01)
    )
    average, sums = ema.EmaHook(0.9), SumsItsLoss()
    hooks = [ema.OptimizerHook(), average, sums, *[ema.CheckpointHook(folder)] * saves]
    resume = ema.latest_checkpoint(folder) if resumes else None
    ema.Runner(wrapped, optimizer, loss, hooks).fit(data(rank), epochs, resume=resume)
    tensors = [*model.state_dict().values(), *average.ema.average().values()]
    return {"draws": draws, "total": sums.total, "tensors": [t.tolist() for t in tensors]}


def refusal(action):
    try:
        action()
    except (ValueError, ema.CheckpointError) as error:
        return str(error)
    return "It was not refused."


def sharded_models():
    mesh = init_device_mesh("cpu", (2,))
    yield "fsdp2", fully_shard(network(), mesh=mesh)
    (gathered := fully_shard(network(), mesh=mesh))(torch.ones(2, 1))
    yield "fsdp2 after a forward pass", gathered
    yield "fsdp1", FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    yield "tensor parallel", parallelize_module(network(), mesh, {"0": ColwiseParallel()})


def refusals_of_sharding(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    runner = ema.Runner(model, optimizer, sys.exit, [ema.OptimizerHook()])
    return [refusal(lambda: ema.ModelEma(model)), refusal(lambda: runner.fit([1], 1))]


def scenarios(folder, rank):
    variants = {
        "loader": {},
        "pipeline": {"data": pipeline},
        "zero": {"zero": True},
        "only rank 0 has the hook": {"saves": rank == 0},
    }
    for name, options in variants.items():
        parts = [train(folder / name, epochs, **options) for epochs in (1, 2, 4)]
        resumed = parts[-1] | {"draws": [draw for part in parts for draw in part["draws"]]}
        yield name, {"unbroken": train(folder / f"{name} whole", 4, **options), "resumed": resumed}

    yield "one resumes", refusal(lambda: train(folder / "loader", 5, resumes=rank == 0))
    yield "from one rank", train(folder / "one rank", 2)
    yield "position of one rank", refusal(lambda: train(folder / "position", 2, data=pipeline))
    train(folder / f"own {rank}", 1, ddp=False)
    yield "own folder", ema.latest_checkpoint(folder / f"own {rank}").name

    for name, model in sharded_models():
        yield name, refusals_of_sharding(model)
    average = ema.ModelEma(model := network())
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    yield "sharded later", [refusal(average.update), refusal(average.swapped().__enter__)]


def join(folder, rank, count):
    store = dist.FileStore(str(folder / f"store of {count}"), count)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=timeout)


def main(rank, folder):
    if rank == 0:
        join(folder, 0, 1)
        train(folder / "one rank", 1)
        train(folder / "position", 1, data=pipeline)
        dist.destroy_process_group()
    join(folder, rank, 2)
    (folder / f"{rank}.json").write_text(json.dumps(dict(scenarios(folder, rank))))
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
