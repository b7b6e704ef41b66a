"""`mlconform_reference.trainer`, with the probe problem as its probe experiment."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mlconform import Device
from mlconform.contracts.trainer import (
    Adam,
    Arrays,
    Classified,
    Conventions,
    Decoded,
    Evaluated,
    Job,
    Metrics,
    Sampling,
    Settings,
    Trained,
    TrainerAdapter,
    VideoBatch,
    VideoJob,
    VideoModel,
    nested,
)
from mlconform.core.spec import specs
from mlconform.targets._shared.tensorflow_devices import devices_of
from mlconform_reference import trainer as reference

from . import video

_NEVER = 10**9
_OPTIMIZER = "trainer.optimizer_config.optimizer"
_RATE = "trainer.optimizer_config.learning_rate"


def _settings(job: Job) -> dict[str, Any]:
    kind, rule = "adam" if isinstance(job.optimizer, Adam) else "sgd", vars(job.optimizer)
    if job.weight_decay:
        kind, rule = "adamw", rule | {"weight_decay_rate": job.weight_decay}
    rate = {"type": "constant", "constant": {"learning_rate": job.rate}}
    if job.schedule:
        steps = {"boundaries": list(range(len(job.schedule) - 1)), "values": list(job.schedule)}
        rate = {"type": "stepwise", "stepwise": steps}
    factors = [] if job.bias_factor == 1 else [{"names": "bias", "factor": job.bias_factor}]
    return video.runtime(job.device, job.replicas) | {
        "runtime.mixed_precision_dtype": job.precision,
        "runtime.initial_loss_scale": job.loss_scale,
        "task.model": {"type": job.model, "num_features": job.features, "num_classes": job.classes},
        "task.model.num_positions": len(job.weights.get("positions", [0])),
        "task.dropout": job.dropout,
        "task.losses.l2_weight_decay": job.l2,
        "task.gradient_clip_norm": job.clip or 0,
        "task.train_data.global_batch_size": job.batch_size,
        "task.train_data.shuffle_buffer_size": job.shuffle_buffer,
        "task.validation_data.global_batch_size": job.validation_batch_size,
        "trainer": {
            "seed": job.seed,
            "train_steps": 0 if job.epochs else job.steps,
            "train_epochs": job.epochs,
            "steps_per_loop": job.steps_per_loop,
            "accumulation_steps": job.accumulate,
            "summary_interval": job.log_every or _NEVER,
            "checkpoint_interval": job.save_every or _NEVER,
            "async_checkpointing": job.async_save,
            "validation_interval": job.evaluate_every or job.evaluate_every_batches or _NEVER,
            "validation_interval_unit": "batches" if job.evaluate_every_batches else "updates",
            "max_to_keep": job.keep,
            "best_checkpoint_export_subdir": "best" if job.keep_best else "",
            "best_checkpoint_eval_metric": "loss" if job.keep_best else "",
            "best_checkpoint_metric_comp": "lower",
        },
        _OPTIMIZER: {"type": kind, kind: rule},
        _RATE: rate,
        "trainer.optimizer_config.warmup.linear.warmup_steps": job.warmup,
        "trainer.optimizer_config.rate_factors": factors,
    }


@contextmanager
def _config(job: Job, *layers: Settings | Path, overrides: Settings | None = None) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as scratch:
        arrays = {
            "task.initial_weights": job.weights,
            "task.train_data.input_path": vars(job.train),
            "task.validation_data.input_path": vars(job.validation),
        }
        inputs = {key: f"{scratch}/{key}.npz" for key in arrays}
        for key, path in inputs.items():
            np.savez(path, allow_pickle=False, **arrays[key])
        files = []
        for number, layer in enumerate(layers):
            files.append(layer if isinstance(layer, Path) else Path(scratch, f"{number}.json"))
            if not isinstance(layer, Path):
                files[-1].write_text(json.dumps(nested(layer)))
        yield reference.load_config(reference.ProbeExperiment, files, inputs, overrides or {})


def _weights(task: reference.Task) -> Arrays:
    return {name: variable.numpy() for name, variable in task.variables.items()}


def _replicas(task: reference.Task) -> int:
    return len(getattr(task.variables["bias"], "values", [None]))


def _trained(config: reference.Experiment, job: Job, folder: Path) -> Trained:
    mode: Any = "train_and_eval" if job.evaluate_every or job.evaluate_every_batches else "train"
    result = reference.run_experiment(config, mode, folder)
    return Trained(
        step=result.step,
        weights=_weights(result.task),
        losses=result.losses,
        evaluations=result.evaluations,
        devices=devices_of(result.task.variables.values()),
        replicas=_replicas(result.task),
    )


class ReferenceTrainer(TrainerAdapter):
    packages = ("mlconform", "tensorflow")
    devices = ("cpu", "gpu", "tpu")
    # It reads all data as a stream without a length, so `iterable` changes nothing.
    capabilities = tuple(sorted(specs()["trainer"].capabilities.keys() - {"static_loss_scaling"}))
    conventions = Conventions(reported_loss="window", remainder="carried")

    def why_absent(self, device: Device) -> str | None:
        is_there = tf.config.list_physical_devices(device.upper())
        return None if is_there else f"TensorFlow finds no {device.upper()}"

    def train(self, job: Job, folder: Path) -> Trained:
        return self.train_configured(job, folder, [], {})

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        return video.saved_weights(folder)

    def best(self, job: Job, folder: Path) -> Arrays:
        (weights,) = video.saved_weights(folder / "best").values()
        return weights

    def evaluate(self, job: Job, times: int) -> Evaluated:
        with _config(job, _settings(job)) as config:
            evaluator = reference.Evaluator.of(config)
            results = [evaluator.run() for _ in range(times)]
        task = evaluator.task
        return Evaluated(
            results=results,
            weights=_weights(task),
            devices=devices_of(task.variables.values()),
            replicas=_replicas(task),
        )

    def evaluate_checkpoint(self, job: Job, folder: Path) -> Metrics:
        with _config(job, _settings(job)) as config:
            result = reference.run_experiment(config, "eval", folder)
        return result.evaluations[result.step]

    def config_keys(self) -> Mapping[str, str]:
        return {
            "steps": "trainer.train_steps",
            "rate": f"{_RATE}.constant.learning_rate",
            "momentum": f"{_OPTIMIZER}.sgd.momentum",
        }

    def train_configured(
        self, job: Job, folder: Path, files: Sequence[Settings], overrides: Settings
    ) -> Trained:
        with _config(job, _settings(job), *files, overrides=overrides) as config:
            return _trained(config, job, folder)

    def train_recorded(self, job: Job, folder: Path, earlier: Path) -> Trained:
        with _config(job, earlier / "params.yaml") as config:
            return _trained(config, job, folder)

    def classify(
        self, model: VideoModel, weights: Arrays, batch: VideoBatch, training: bool, device: Device
    ) -> Classified:
        return video.classify(model, weights, batch, training, device)

    def read_records(self, pattern: str, sampling: Sampling) -> Iterable[Decoded]:
        return video.read_records(pattern, sampling)

    def train_videos(self, job: VideoJob, folder: Path) -> Mapping[int, Arrays]:
        video.run(job, "train", folder)
        return video.saved_weights(folder)

    def evaluate_videos(self, job: VideoJob, folder: Path) -> Metrics:
        result = video.run(job, "eval", folder)
        return result.evaluations[result.step]
