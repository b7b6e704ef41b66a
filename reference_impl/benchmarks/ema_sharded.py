"""Time what sharded training adds: an average's update, its host time, and a save's stall.

Contenders take turns, so that a change in the machine's load meets them alike.
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import torchvision
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mlconform_reference import ema
from mlconform_reference.ema.sharding import local

DECAY = 0.999
RANKS = 2
Work = Callable[[], object]


def compare(
    title: str, own: Work, peer: Work, rounds: int, due: float, between: Work = lambda: None
) -> None:
    seconds: dict[Work, list[float]] = {own: [], peer: []}
    shuffler = random.Random(0)
    for _ in range(rounds + 2):
        for work in shuffler.sample([own, peer], 2):
            start = time.perf_counter()
            work()
            seconds[work].append(time.perf_counter() - start)
            between()
    # The first rounds plan, and touch new memory.
    mine, theirs = (statistics.median(times[2:]) for times in seconds.values())
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        verdict = "met" if mine <= due * theirs else "MISSED"
        print(f"{title}: {mine * 1e3:.3g} ms against {theirs * 1e3:.3g} ms", end=", ")
        print(f"{mine / theirs:.2f} of the peer's time ({due} is due: {verdict});", end=" ")
        print(f"the first took {seconds[own][0] * 1e3:.3g} ms")


def compare_updates(title: str, model: nn.Module, rounds: int, due: float) -> None:
    """The peer is `_foreach_lerp_` on lists of this rank's float tensors that were made before."""
    lives = [local(each) for each in model.state_dict().values() if each.is_floating_point()]
    averages = [each.clone() for each in lives]
    average = ema.ModelEma(model, DECAY)
    compare(
        title, average.update, lambda: torch._foreach_lerp_(averages, lives, 1 - DECAY), rounds, due
    )


def with_single_elements(model: nn.Module) -> nn.Module:
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data[(slice(1),) * tensor.dim()].clone()
    return model


def compare_saves(folder: Path, rounds: int) -> None:
    model = nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(50)))  # 200 MB
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    runner = ema.Runner(model, optimizer, nn.functional.mse_loss, [])
    numbers = itertools.count()
    compare(
        "The stall of a save in the background, beside a blocking dcp.save",
        lambda: runner.save(folder / "own", in_background=True),
        lambda: dcp.save(model.state_dict(), checkpoint_id=folder / f"peer {next(numbers)}"),
        rounds,
        0.3,
        between=lambda: (runner.wait_for_save(), distributed.barrier()),
    )


def on_each_rank(rank: int, folder: Path, rounds: int) -> None:
    store = distributed.FileStore(str(folder / "store"), RANKS)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    model = torchvision.models.resnet50()
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    compare_updates(f"An update of ResNet-50's average on {RANKS} ranks", model, rounds, 1.15)
    compare_saves(folder, rounds // 10)
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    tiny = with_single_elements(torchvision.models.resnet50())
    compare_updates("The host time of an update", tiny, 20 * rounds, 1.2)
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), rounds
        torch.multiprocessing.start_processes(on_each_rank, arguments, RANKS, start_method="fork")


if __name__ == "__main__":
    main()
