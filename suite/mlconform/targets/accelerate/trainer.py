"""An `Accelerator` in one process, in the loop of its guides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import Accelerator, state, utils
from torch.utils.data import DataLoader

from mlconform.contracts.trainer import Arrays, Conventions, Job, Trained, TrainerAdapter, pytorch

from .progress import Progress


def _accelerator(job: Job, folder: Path) -> Any:
    # It expects one job per process.
    for shared in (state.AcceleratorState, state.GradientState):
        shared._shared_state.clear()
    options = {}
    if job.save_every:
        options["project_config"] = utils.ProjectConfiguration(
            str(folder), automatic_checkpoint_naming=True, total_limit=job.keep
        )
    return Accelerator(
        cpu=True,
        mixed_precision="bf16" if job.precision == "bfloat16" else "no",
        gradient_accumulation_steps=job.accumulate,
        **options,
    )


class _Script:
    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.accelerator, self.progress = job, _accelerator(job, folder), Progress()
        self.losses: dict[int, float] = {}
        utils.set_seed(job.seed)
        self.probe = pytorch.Probe(job)
        optimizer = pytorch.optimizer(job, self.probe)
        loader = DataLoader(pytorch.dataset(job, job.train), job.batch_size, job.shuffle_buffer > 0)
        self.model, self.optimizer, self.loader, self.scheduler = self.accelerator.prepare(
            self.probe, optimizer, loader, pytorch.scheduler(job, optimizer)
        )
        self.accelerator.register_for_checkpointing(self.progress)
        if saved := [int(path.name.rpartition("_")[2]) for path in folder.glob("checkpoints/*")]:
            self.accelerator.load_state()
            self.accelerator.project_configuration.iteration = max(saved) + 1
            # As in its examples, a checkpoint from an epoch's end resumes at the next epoch.
            if not job.iterable:
                self.progress.batches %= len(self.loader)

    def fit(self) -> None:
        progress = self.progress
        while progress.updates < self.job.steps:
            loader, has_begun = self.loader, progress.batches > 0
            if has_begun:
                loader = self.accelerator.skip_first_batches(loader, progress.batches)
            for inputs, labels in loader:
                progress.batches += 1
                self._train_on(inputs, labels)
                if progress.updates == self.job.steps:
                    return
            if not progress.batches:
                return
            progress.batches = 0

    def _train_on(self, inputs: torch.Tensor, labels: torch.Tensor) -> None:
        job, accelerator, progress = self.job, self.accelerator, self.progress
        with accelerator.accumulate(self.model):
            loss = self.probe.loss(self.model(inputs), labels)
            value = loss.item()
            accelerator.backward(loss)
            if job.clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(self.model.parameters(), job.clip)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        if accelerator.sync_gradients:
            progress.updates += 1
            self.losses[progress.updates] = value
            is_last = progress.updates == job.steps
            if job.save_every and (is_last or progress.updates % job.save_every == 0):
                accelerator.save_state()


def _saved(checkpoint: Path) -> Arrays:
    """From either of the formats that `load_state` reads."""
    if (pickled := checkpoint / "pytorch_model.bin").exists():
        return pytorch.weights(torch.load(pickled))
    return pytorch.weights(safetensors.torch.load_file(checkpoint / "model.safetensors"))


class AccelerateTrainer(TrainerAdapter):
    packages = ("accelerate", "torch")
    # Evaluation, and the choice of the best checkpoint, are the user's own code.
    capabilities = (
        *("schedule", "clip", "accumulate", "shuffle", "dropout", "iterable", "token_model"),
        *("mixed_precision", "checkpoint", "rotation", "resume_data", "group_rates"),
    )
    conventions = Conventions(short_window="scaled")

    def train(self, job: Job, folder: Path) -> Trained:
        script = _Script(job, folder)
        script.fit()
        return Trained(
            step=script.progress.updates,
            weights=pytorch.weights(script.probe.state_dict()),
            losses=script.losses,
            devices={script.accelerator.device.type},
        )

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        return {
            torch.load(path / "custom_checkpoint_0.pkl")["updates"]: _saved(path)
            for path in folder.glob("checkpoints/*")
        }
