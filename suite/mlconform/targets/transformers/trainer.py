"""The `Trainer` in one process, resuming from `get_last_checkpoint`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.utils.data import default_collate
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from mlconform.contracts.trainer import (
    Adam,
    Arrays,
    Conventions,
    Evaluated,
    Job,
    Trained,
    TrainerAdapter,
    pytorch,
)

from .common import InOrder, Model

_IGNORED = -100


class _Classifier(Model):
    """Like the library's classifiers, it takes no keywords for the loss, and returns a mean."""

    def forward(self, inputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": self.probe.loss(self.probe(inputs), labels)}


class _LanguageModel(Model):
    """Like its language models, it divides by the count that the trainer passes."""

    def forward(self, inputs: Tensor, labels: Tensor, **loss_kwargs: Any) -> dict[str, Tensor]:
        is_target, count = labels != _IGNORED, loss_kwargs.get("num_items_in_batch")
        losses = self.probe.loss(self.probe(inputs), labels * is_target, "none")[is_target]
        return {"loss": losses.mean() if count is None else losses.sum() / count}


class _Logs(TrainerCallback):
    """Those of this run. `log_history` also holds those of the runs before it."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
        self.entries.append({**logs, "step": state.global_step})


def _collated(rows: list[tuple[Tensor, ...]]) -> dict[str, Tensor]:
    inputs, labels, mask = default_collate(rows)
    return {"inputs": inputs, "labels": labels.masked_fill(mask == 0, _IGNORED)}


def _arguments(job: Job, folder: Path | str) -> Any:
    adam = job.optimizer if isinstance(job.optimizer, Adam) else Adam()
    return TrainingArguments(
        str(folder),
        use_cpu=True,
        bf16=job.precision == "bfloat16",
        per_device_train_batch_size=job.batch_size,
        per_device_eval_batch_size=job.validation_batch_size,
        num_train_epochs=job.epochs or 1,
        max_steps=-1 if job.epochs else job.steps,
        gradient_accumulation_steps=job.accumulate,
        max_grad_norm=job.clip or 0,
        learning_rate=job.rate,
        weight_decay=job.weight_decay,
        adam_beta1=adam.beta_1,
        adam_beta2=adam.beta_2,
        adam_epsilon=adam.epsilon,
        lr_scheduler_type="constant_with_warmup",
        warmup_steps=job.warmup,
        seed=job.seed,
        logging_steps=job.log_every or 500,
        eval_strategy="steps" if job.evaluate_every else "no",
        eval_steps=job.evaluate_every,
        metric_for_best_model="loss" if job.keep_best else None,
        save_strategy="steps" if job.save_every else "no",
        save_steps=job.save_every or 1,
        save_total_limit=job.keep,
        report_to="none",
        disable_tqdm=True,
    )


def _trainer(job: Job, folder: Path | str) -> Any:
    is_masked = not (job.train.mask.all() and job.validation.mask.all())
    kind = _LanguageModel if job.model == "tokens" or is_masked else _Classifier
    model = kind(pytorch.Probe(job))
    optimizer = scheduler = None
    # Its arguments describe only AdamW, and schedules of known shapes.
    if job.schedule or not isinstance(job.optimizer, Adam):
        optimizer = pytorch.optimizer(job, model)
        scheduler = pytorch.scheduler(job, optimizer) if job.schedule else None
    return (Trainer if job.shuffle_buffer or job.iterable else InOrder)(
        model,
        _arguments(job, folder),
        data_collator=_collated,
        train_dataset=pytorch.dataset(job, job.train, masks=True),
        eval_dataset=pytorch.dataset(job, job.validation, masks=True),
        optimizers=(optimizer, scheduler),
    )


def _saved(checkpoint: Path) -> Arrays:
    return pytorch.weights(safetensors.torch.load_file(checkpoint / "model.safetensors"))


def _state(checkpoint: Path) -> Any:
    return TrainerState.load_from_json(checkpoint / "trainer_state.json")


class TransformersTrainer(TrainerAdapter):
    packages = ("transformers", "accelerate", "torch")
    capabilities = (
        *("schedule", "warmup", "adamw", "clip", "accumulate", "shuffle", "dropout", "epochs"),
        *("iterable", "token_model", "masked_loss", "mixed_precision", "evaluate"),
        *("checkpoint", "rotation", "best", "resume_data", "group_rates"),
    )
    conventions = Conventions(reported_loss="window", short_window="averaged")

    def train(self, job: Job, folder: Path) -> Trained:
        trainer, recorder = _trainer(job, folder), _Logs()
        trainer.add_callback(recorder)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
        logs = recorder.entries
        return Trained(
            step=trainer.state.global_step,
            weights=pytorch.weights(trainer.model.state_dict()),
            losses={log["step"]: log["loss"] for log in logs if "loss" in log},
            evaluations={
                log["step"]: {"loss": log["eval_loss"]} for log in logs if "eval_loss" in log
            },
            devices={trainer.model.device.type},
        )

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        return {_state(path).global_step: _saved(path) for path in folder.glob("checkpoint-*")}

    def best(self, job: Job, folder: Path) -> Arrays:
        return _saved(Path(_state(Path(get_last_checkpoint(folder))).best_model_checkpoint))

    def evaluate(self, job: Job, times: int) -> Evaluated:
        with tempfile.TemporaryDirectory() as folder:
            trainer = _trainer(job, folder)
            runs = [trainer.evaluate() for _ in range(times)]
        return Evaluated(
            results=[{"loss": run["eval_loss"]} if "eval_loss" in run else {} for run in runs],
            weights=pytorch.weights(trainer.model.state_dict()),
        )
