"""Fine-tune distilgpt2 on Python's reference manual, fully sharded and with an average.

    torchrun --nproc-per-node 2 finetune_gpt2.py FOLDER

Start it again after a kill, and it goes on from its last checkpoint to the same weights.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

from mlconform_reference import ema

LENGTH = 64


def loss(model: nn.Module, tokens: torch.Tensor) -> tuple[torch.Tensor, int]:
    tokens = tokens.to(next(model.parameters()).device)
    logits, targets = model(tokens[:, :-1]).logits, tokens[:, 1:].flatten()
    total = nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
    return total, len(targets)


class Prints(ema.Hook):
    def after_step(self, runner: ema.Runner) -> None:
        if runner.rank == 0:
            print(f"step {runner.step}: loss {runner.step_loss:.3f}", flush=True)

    def after_epoch(self, runner: ema.Runner) -> None:
        if runner.rank == 0:
            print(f"the average's validation loss: {runner.metrics:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--rows", type=int, default=32, help=f"of {LENGTH} tokens, to train on")
    parser.add_argument("--init-method", default="env://")
    options = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(None, options.init_method, rank=rank, world_size=ranks)

    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False))
    rows = tokens.unfold(0, LENGTH + 1, LENGTH)
    train, held_out = rows[: options.rows], rows[options.rows :][:5]
    loader = DataLoader(train, 2, sampler=DistributedSampler(train))
    # No sampler here, since it would pad the shares with rows that then count twice.
    validation = DataLoader(held_out[rank::ranks], 2)

    model = AutoModelForCausalLM.from_pretrained(options.model)
    mesh = init_device_mesh(device, (ranks,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(rank)  # Each rank draws its own dropout masks.

    hooks = [
        ema.OptimizerHook(max_norm=1.0),
        ema.EmaHook(0.5),
        ema.CheckpointHook(options.folder, keep=1, every=3, in_background=True),
        Prints(),
    ]
    runner = ema.Runner(model, torch.optim.AdamW(model.parameters(), 1e-4), loss, hooks)
    runner.fit(
        loader,
        epochs=1,
        validate=lambda _: runner.mean_loss(validation),
        resume=ema.latest_checkpoint(options.folder),
    )
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
