"""The `Trainer` on CPU ranks, resuming from `get_last_checkpoint`."""

from pathlib import Path
from typing import Any

import safetensors.numpy
from torch import Tensor
from transformers import (
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from mlconform.contracts.distributed import Job, Observer, Trained, pytorch

from .common import InOrder, Model


class _Model(Model):
    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        uses_branch: Tensor,
        row: Tensor,
        **loss_kwargs: Any,
    ) -> dict[str, Tensor]:
        """As the library's own models do, it divides by the count that the trainer passes."""
        targets = loss_kwargs.get("num_items_in_batch")
        targets = pytorch.targets({"labels": labels}) if targets is None else targets
        return {"loss": self.probe(input_ids, labels, uses_branch, row) / targets}


class _Observing(TrainerCallback):
    def __init__(self, observer: Observer, model: _Model) -> None:
        self._observer, self._model = observer, model

    def on_step_end(self, *arguments: Any, **others: Any) -> None:
        self._observer.updated(lambda: pytorch.weights(self._model))

    def on_log(self, *arguments: Any, logs: dict[str, float], **others: Any) -> None:
        if "loss" in logs:
            self._observer.reported(logs["loss"])


def _arguments(job: Job, folder: Path) -> Any:
    return TrainingArguments(
        str(folder),
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=job.has_unused_parameters,
        per_device_train_batch_size=job.batch_size,
        per_device_eval_batch_size=job.batch_size,
        num_train_epochs=job.epochs,
        max_steps=job.steps if job.stream else -1,
        gradient_accumulation_steps=job.accumulate,
        max_grad_norm=job.clip or 0,
        seed=job.seed,
        data_seed=job.shuffle_seed,
        dataloader_num_workers=job.loader_workers,
        save_strategy="steps" if job.save_every else "no",
        save_steps=job.save_every or 1,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
        **({"enable_jit_checkpoint": True} if job.save_on_signal else {}),
    )


class Transformers(pytorch.TorchAdapter):
    packages = ("transformers", "accelerate", "torch")
    capabilities = (
        *("replicated", "accumulate", "clip", "schedule", "loss_report", "evaluate"),
        *("shuffle", "stream", "loader_workers"),
        *("checkpoint", "resume_data", "save_on_signal", "consolidate"),
    )

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        model = _Model(pytorch.Probe(job, observer))
        optimizer = pytorch.optimizer(job, model.parameters())
        trainer = (InOrder if job.shuffle_seed is None and not job.stream else Trainer)(
            model,
            _arguments(job, folder),
            train_dataset=pytorch.dataset(job),
            optimizers=(optimizer, pytorch.scheduler(job, optimizer)),
            callbacks=[_Observing(observer, model)],
        )
        trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
        results: dict[str, Any] = {}
        if job.validation:
            metrics = trainer.evaluate(pytorch.dataset(job, validation=True))
            results["evaluation"] = metrics["eval_loss"]
        if job.consolidate:
            trainer.save_model(folder / "final")
        if job.consolidate and job.rank == 0:
            saved = safetensors.numpy.load_file(folder / "final/model.safetensors")
            results["consolidated"] = {n.removeprefix("probe."): t for n, t in saved.items()}
        return pytorch.trained(model, **results)
