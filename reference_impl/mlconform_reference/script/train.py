"""Train a classifier on one rank or under torchrun, and resume exactly from `--out`.

Replace `make_model` and `make_data` with your own. This file needs only torch.
"""

import argparse
import contextlib
import itertools
import os
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def make_model() -> nn.Module:
    hidden = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(*hidden, nn.Linear(32, 2))


def make_data(rows: int, seed: int) -> TensorDataset:
    inputs = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
    parser.add_argument("--accumulate", type=int, default=2, help="batches per update")
    parser.add_argument("--save-every", type=int, default=4, help="updates; it evaluates then too")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--init-method", default="env://", help="how the ranks meet")
    return parser.parse_args()


class Training:
    def __init__(self, options: argparse.Namespace, rank: int, ranks: int) -> None:
        self.options, self.rank, self.ranks = options, rank, ranks
        self.device = torch.device("cpu")
        if torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(self.device)
        torch.manual_seed(options.seed)
        self.model = make_model().to(self.device)
        self.parallel = nn.parallel.DistributedDataParallel(self.model) if ranks > 1 else None
        self.data, self.validation = make_data(192, seed=1), make_data(64, seed=2)
        self.per_update = options.batch_size * options.accumulate
        self.per_epoch = len(self.data) // (self.per_update * ranks)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        steps = options.epochs * self.per_epoch
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        self.step, self.path = 0, options.out / "last.pt"

    def parts(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def resume(self) -> None:
        if self.path.exists():
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
            for name, part in self.parts().items():
                part.load_state_dict(saved[name])
            self.step = saved["step"]

    def save(self) -> None:
        """A kill leaves the old checkpoint or the new one, and never a part of either."""
        state = {name: part.state_dict() for name, part in self.parts().items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with (draft := self.path.with_suffix(".partial")).open("wb") as file:
            torch.save(state | {"step": self.step}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def fit(self) -> None:
        options, last = self.options, self.options.epochs * self.per_epoch
        sampler = DistributedSampler[Any](self.data, self.ranks, self.rank, seed=options.seed)
        while self.step < last:
            # The step alone decides the rows and the random numbers, so it is all that is saved.
            epoch, done = divmod(self.step, self.per_epoch)
            sampler.set_epoch(epoch)
            rows = list(sampler)[done * self.per_update : self.per_epoch * self.per_update]
            self.seed()
            loader = DataLoader(
                self.data, options.batch_size, sampler=rows, num_workers=options.workers
            )
            batches = iter(loader)
            while window := list(itertools.islice(batches, options.accumulate)):
                self.update(window)
                if self.rank == 0 and (self.step % options.save_every == 0 or self.step == last):
                    print(f"step {self.step}: accuracy {self.evaluate():.2f}")
                    self.save()

    def seed(self) -> None:
        torch.manual_seed(hash((self.options.seed, self.step, self.rank)) % 2**63)

    def update(self, window: list[list[torch.Tensor]]) -> None:
        self.seed()
        self.model.train()
        for batch in window:
            inputs, labels = (each.to(self.device) for each in batch)
            defers = self.parallel and batch is not window[-1]
            with self.parallel.no_sync() if self.parallel and defers else contextlib.nullcontext():
                loss = nn.functional.cross_entropy((self.parallel or self.model)(inputs), labels)
                (loss / len(window)).backward()
        # The gradient is the same on all ranks, so they all stop at a NaN, before any save.
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, error_if_nonfinite=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.step += 1

    @torch.no_grad()
    def evaluate(self) -> float:
        self.model.eval()
        correct = sum(
            int((self.model(inputs.to(self.device)).argmax(1).cpu() == labels).sum())
            for inputs, labels in DataLoader(self.validation, 32)
        )
        return correct / len(self.validation)


def main() -> None:
    options = parse_options()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, options.init_method, rank=rank, world_size=ranks)
    training = Training(options, rank, ranks)
    training.resume()
    training.fit()
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
