"""Runs on real Gloo ranks. As a script, it writes what each rank saw to FOLDER/RANK.json."""

import dataclasses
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
    except (ValueError, ema.CheckpointError, ema.ModelChangedError) as error:
        return str(error)
    return "It was not refused."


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

    yield from saves_by_one_rank(folder, rank)
    yield from uneven_data(folder, rank)
    yield from sharding(folder)


class SavesOnRank0(ema.Hook):
    def __init__(self, path, priority):
        self.path, self.priority = path, priority

    def after_epoch(self, runner):
        if runner.rank == 0:
            runner.save(self.path)
        if self.priority == ema.Priority.CHECKPOINT:
            dist.barrier()

    def after_run(self, runner):
        if runner.rank == 0:
            runner.save(self.path.with_name("after_run.pt"))


def plain_runner(model, *hooks, optimizer=None, **options):
    def loss(model, batch):
        return model(torch.as_tensor(batch, dtype=torch.float32).reshape(-1, 1)).square().mean()

    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    return ema.Runner(model, optimizer, loss, [ema.OptimizerHook(**options), *hooks])


def ddp():
    return nn.parallel.DistributedDataParallel(network())


def saves_by_one_rank(folder, rank):
    late = SavesOnRank0(folder / "late.pt", ema.Priority.CHECKPOINT)
    runner = plain_runner(ddp(), late, ema.CheckpointHook(folder / "beside"))
    runner.fit(loader(rank), 1)
    if rank == 0:
        runner.save(folder / "after.pt")
    early = plain_runner(ddp(), SavesOnRank0(folder / "early.pt", ema.Priority.NORMAL))
    yield "early save", refusal(lambda: early.fit(loader(rank), 1))


@dataclasses.dataclass
class FinishesItsPass:
    length: int
    start: int = 0
    position: int = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for position in range(start + 1, self.length + 1):
            self.position = position
            yield [1, 2]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


def uneven_data(folder, rank):
    batches = [[1, 2]] * (2 + rank)
    yield "uneven", refusal(lambda: plain_runner(ddp()).fit(batches, 1))
    runner = plain_runner(ddp(), accumulate=3, defer_sync=True)
    runner.fit(batches, 4, drop_uneven=True)
    yield "uneven, dropped", runner.step
    for epochs in (1, 2):
        runner = plain_runner(ddp(), ema.CheckpointHook(folder / "uneven"))
        resume = ema.latest_checkpoint(folder / "uneven")
        runner.fit(FinishesItsPass(2 + 2 * rank), epochs, resume=resume, drop_uneven=True)
    yield "uneven, resumed", runner.step
    yield "timeout", runner.ranks.group._get_backend(torch.device("cpu")).options._timeout.seconds


def whole(tensors):
    return {
        n: (t.full_tensor() if hasattr(t, "full_tensor") else t).tolist()
        for n, t in tensors.items()
    }


def sharding(folder):
    mesh = init_device_mesh("cpu", (2,))
    model, average = fully_shard(network(), mesh=mesh), ema.EmaHook(0.9)
    plain_runner(model, average, ema.CheckpointHook(folder / "fsdp", keep=2)).fit(loader(0), 3)
    yield "fsdp2", {"live": whole(model.state_dict()), "ema": whole(average.ema.average())}

    model = fully_shard(network(), mesh=mesh)
    (loaded := ema.ModelEma(model)).load_state_dict(average.ema.state_dict())
    model(torch.ones(2, 1))  # This leaves the gathered weights in the model.
    loaded.write_back()
    yield "fsdp2, written back", whole(model.state_dict())

    model = fully_shard(network(), mesh=mesh)
    backwards = torch.optim.Adam(list(model.parameters())[::-1])
    runner = plain_runner(model, ema.EmaHook(), optimizer=backwards)
    yield "other order", refusal(lambda: runner.fit([[1, 2]], 4, resume=folder / "fsdp/epoch_3"))

    fsdp1 = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    yield "fsdp1", refusals_of_sharding(fsdp1)
    normed = fully_shard(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)), mesh=mesh)
    yield "spectral norm", refusal(lambda: ema.ModelEma(normed))
    earlier = ema.ModelEma(model := network())
    fully_shard(model, mesh=mesh)
    yield "sharded later", refusal(earlier.update)

    runner = plain_runner(network())
    ranks = [runner.rank]
    runner.model = nn.parallel.DistributedDataParallel(runner.model)
    yield "wrapped later", [*ranks, runner.rank]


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
