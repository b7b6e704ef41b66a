"""An `Accelerator` on CPU ranks, in the loop of its guides."""

import itertools
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import (
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    ProjectConfiguration,
    set_seed,
)
from torch.utils.data import DataLoader

from mlconform.contracts.distributed import Job, Observer, Trained, pytorch

from .progress import Progress


class _Script:
    def __init__(self, job: Job, folder: Path, observer: Observer, is_stateful: bool) -> None:
        self.is_stateful = is_stateful
        self.job, self.observer, self.progress = job, observer, Progress()
        self.accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_plugin=GradientAccumulationPlugin(
                num_steps=job.accumulate, sync_each_batch=not job.defer_sync
            ),
            project_config=ProjectConfiguration(str(folder), automatic_checkpoint_naming=True),
            dataloader_config=DataLoaderConfiguration(
                **{"use_stateful_dataloader": True} if is_stateful else {}
            ),
            kwargs_handlers=[
                DistributedDataParallelKwargs(find_unused_parameters=job.has_unused_parameters)
            ],
        )
        if job.is_seeded:
            set_seed(job.seed, device_specific=True)
        probe = pytorch.Probe(job, observer)
        optimizer = pytorch.optimizer(job, probe.parameters())
        options = {"shuffle": job.shuffle_seed is not None, "num_workers": job.loader_workers}
        loader = DataLoader(pytorch.dataset(job), job.batch_size, **options)  # type: ignore[arg-type]
        self.model, self.optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            probe, optimizer, loader, pytorch.scheduler(job, optimizer)
        )
        self.accelerator.register_for_checkpointing(self.progress)
        if saved := list(folder.glob("checkpoints/*")):
            self.accelerator.load_state()
            self.accelerator.project_configuration.iteration = len(saved)

    def fit(self) -> None:
        job, progress = self.job, self.progress
        has_equal_targets = len(set((job.train.labels >= 0).sum(axis=1))) == 1
        while progress.epoch < job.epochs:
            self.loader.set_epoch(progress.epoch)
            loader = self.loader
            if progress.batches and not self.is_stateful:
                loader = self.accelerator.skip_first_batches(loader, progress.batches)
            (self._epoch if has_equal_targets else self._epoch_by_targets)(loader)
            progress.epoch, progress.batches = progress.epoch + 1, 0
            if job.save_every and progress.updates % job.save_every == 0:
                self.accelerator.save_state()

    def _epoch(self, loader: Any) -> None:
        for batch in loader:
            self.progress.batches += 1
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(pytorch.mean_loss(self.model, batch))
                self._step()

    def _epoch_by_targets(self, loader: Any) -> None:
        """The guide's loop for samples of variable size."""
        accelerator, batches = self.accelerator, iter(loader)
        while window := list(itertools.islice(batches, self.job.accumulate)):
            own = torch.stack([pytorch.targets(batch) for batch in window]).sum()
            weight = self.job.accumulate * accelerator.num_processes / accelerator.gather(own).sum()
            for batch in window:
                with nullcontext() if batch is window[-1] else accelerator.no_sync(self.model):
                    accelerator.backward(self.model(**batch) * weight)
            self._step()

    def _step(self) -> None:
        job, accelerator, progress = self.job, self.accelerator, self.progress
        if job.clip and accelerator.sync_gradients:
            accelerator.clip_grad_norm_(self.model.parameters(), job.clip)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        if accelerator.sync_gradients:
            progress.updates += 1
            self.observer.updated(lambda: pytorch.weights(self.model))
            is_inside = progress.batches < job.batches_per_epoch
            if job.save_every and progress.updates % job.save_every == 0 and is_inside:
                accelerator.save_state()

    @torch.no_grad()
    def evaluate(self) -> float:
        rows = DataLoader(pytorch.dataset(self.job, validation=True), self.job.batch_size)
        probe, losses = self.accelerator.unwrap_model(self.model), []
        for batch in self.accelerator.prepare(rows):
            singles = ({k: v[[n]] for k, v in batch.items()} for n in range(len(batch["row"])))
            own = torch.stack([pytorch.mean_loss(probe, single) for single in singles])
            losses.append(self.accelerator.gather_for_metrics(own))
        return float(torch.cat(losses).mean())


class Accelerate(pytorch.TorchAdapter):
    packages: Sequence[str] = ("accelerate", "torch")
    has_stateful_loader = False
    capabilities: Collection[str] = (
        *("replicated", "accumulate", "deferred_sync", "clip", "schedule", "evaluate"),
        *("shuffle", "stream", "loader_workers", "checkpoint", "resume_data", "consolidate"),
    )

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        script = _Script(job, folder, observer, self.has_stateful_loader)
        script.fit()
        state = script.accelerator.get_state_dict(script.model)
        return pytorch.trained(
            script.model,
            evaluation=script.evaluate() if job.validation else None,
            consolidated={name: each.numpy() for name, each in state.items()},
        )
