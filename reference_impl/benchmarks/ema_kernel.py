"""Time the reference EMA's Triton kernel on a GPU, beside timm, `_foreach_lerp_` and a plain copy.

All contenders take turns in one process. A time runs until the GPU is idle, so it holds the host's
work too. A billion parameters take 28 GB.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable

import torch
import torchvision
from timm.utils.model_ema import ModelEmaV3
from torch import nn

from mlconform_reference.ema import ModelEma

DECAY = 0.999
KERNEL, COPY, PEERS = "reference, triton", "copy", ("timm", "_foreach_lerp_")
GOAL_OF_COPY_BANDWIDTH = 0.8
_TENSORS_OF_THE_LARGE_MODEL = 256

Update = Callable[[], object]


def contenders(model: nn.Module) -> dict[str, Update]:
    weights = [parameter.detach() for parameter in model.parameters()]
    averages = [weight.to(torch.float32, copy=True) for weight in weights]
    source, target = (averages[0].new_zeros(sum(map(torch.numel, weights))) for _ in range(2))
    timm = ModelEmaV3(model, decay=DECAY)  # It keeps bfloat16 weights' average in bfloat16.

    def foreach() -> None:
        is_wide = weights[0].dtype == torch.float32
        torch._foreach_lerp_(
            averages, weights if is_wide else [w.float() for w in weights], 1 - DECAY
        )

    return {
        KERNEL: ModelEma(model, DECAY, backend="triton").update,
        "reference, foreach": ModelEma(model, DECAY, backend="foreach").update,
        "timm": lambda: timm.update(model),
        "_foreach_lerp_": foreach,
        COPY: lambda: target.copy_(source),
    }


def median_seconds(updates: dict[str, Update], rounds: int, wait: Update) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in updates}
    shuffler = random.Random(0)
    for _ in range(1 + rounds):
        for name, update in shuffler.sample(list(updates.items()), len(updates)):
            wait()
            start = time.perf_counter()
            update()
            wait()
            seconds[name].append(time.perf_counter() - start)
    # The first round compiles and plans.
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def report(title: str, model: nn.Module, rounds: int, wait: Update) -> None:
    seconds = median_seconds(contenders(model), rounds, wait)
    peer = min(seconds[name] for name in PEERS)
    print(f"\n{title:<40}{'ms':>10}{'of best peer':>14}")
    for name, each in seconds.items():
        print(f"{name:<40}{each * 1e3:>10.3f}{each / peer:>14.2f}")
    # Both read and write 4 bytes per element, and an update reads the weight too.
    moved = next(model.parameters()).element_size() + 8
    share = moved / 8 * seconds[COPY] / seconds[KERNEL]
    print(f"The kernel has {share:.0%} of the copy's bandwidth, and is", end=" ")
    print("ahead of both peers." if seconds[KERNEL] < peer else "BEHIND a peer.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--parameters", type=int, default=10**9, help="of the large model")
    parser.add_argument("--model", default="resnet50", help="the other one, from torchvision")
    parser.add_argument("--device", default="cuda", help="cpu only tries this script out")
    options = parser.parse_args()
    is_cuda = options.device != "cpu"
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    wait: Update = torch.cuda.synchronize if is_cuda else lambda: None
    print(f"torch {torch.__version__} on", torch.cuda.get_device_name() if is_cuda else "the CPU")
    print(f"The goal on the large model is {GOAL_OF_COPY_BANDWIDTH:.0%} of the copy's bandwidth.")
    size = options.parameters // _TENSORS_OF_THE_LARGE_MODEL
    models: dict[str, Callable[[], nn.Module]] = {
        options.model: lambda: torchvision.models.get_model(options.model),
        f"{options.parameters:,} parameters": lambda: nn.ParameterList(
            torch.randn(size, device=options.device) for _ in range(_TENSORS_OF_THE_LARGE_MODEL)
        ),
    }
    for title, build in models.items():
        for dtype in (torch.float32, torch.bfloat16):
            report(f"{title}, {dtype}", build().to(options.device, dtype), options.rounds, wait)


if __name__ == "__main__":
    main()
