"""The Model Garden's driver, `official.core`, on a small `Task` with the base class's steps."""

import gc
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, train_lib, train_utils
from official.modeling import performance, tf_utils

from mlconform import Device
from mlconform.contracts.trainer import (
    Adam,
    Arrays,
    Classified,
    Conventions,
    Evaluated,
    Job,
    Metrics,
    Settings,
    Trained,
    TrainerAdapter,
    VideoBatch,
    VideoModel,
    nested,
)
from mlconform.targets._shared.tensorflow_devices import cpu_strategy, devices_of

from . import video

_OPTIMIZER = "trainer.optimizer_config.optimizer"
_RATE = "trainer.optimizer_config.learning_rate"

gc.freeze()  # so that the collection before each run need not walk TensorFlow's modules


class _TiedOutput(tf_keras.layers.Layer):
    def __init__(self, embedding: Any, job: Job) -> None:
        super().__init__()
        self.embedding = embedding
        self.positions = self.add_weight(
            "positions", job.weights["positions"].shape, trainable=False
        )
        self.bias = self.add_weight("bias", [job.classes])

    def call(self, vectors: Any) -> Any:
        tied = self.embedding.embeddings
        return tf.matmul(vectors + self.positions, tied, transpose_b=True) + self.bias


def _variables(model: Any) -> dict[str, Any]:
    first, last = model.layers
    if isinstance(last, _TiedOutput):
        return {"embedding": first.embeddings, "positions": last.positions, "bias": last.bias}
    return {"kernel": last.kernel, "bias": last.bias}


class _ProbeTask(base_task.Task):
    def __init__(self, params: Any, job: Job) -> None:
        super().__init__(params)
        self.job = job

    def build_model(self) -> Any:
        job, layers = self.job, tf_keras.layers
        if job.model == "tokens":
            embedding = layers.Embedding(job.classes, job.features)
            ids = layers.Input([len(job.weights["positions"])], dtype="int64")
            model = tf_keras.Sequential([ids, embedding, _TiedOutput(embedding, job)])
        else:
            penalty = tf_keras.regularizers.l2(job.l2 / 2) if job.l2 else None
            dense = layers.Dense(job.classes, kernel_regularizer=penalty)
            inputs = layers.Input([job.features])
            model = tf_keras.Sequential([inputs, layers.Dropout(job.dropout), dense])
        for name, variable in _variables(model).items():
            variable.assign(job.weights[name])
        return model

    def create_optimizer(self, *configs: Any, **more: Any) -> Any:
        optimizer = super().create_optimizer(*configs, **more)
        if not self.job.loss_scale:
            return optimizer
        # As `runtime.loss_scale` does in float16, but that cannot set where a dynamic scale starts.
        return tf_keras.mixed_precision.LossScaleOptimizer(optimizer, True, self.job.loss_scale)

    def build_inputs(self, params: Any, input_context: Any = None) -> Any:
        examples = self.job.train if params.is_training else self.job.validation
        rows = tf.data.Dataset.from_tensor_slices((examples.inputs, examples.labels))
        # After a filter, tf.data no longer knows the length.
        rows = rows.filter(lambda *row: True) if self.job.iterable else rows
        if params.is_training and self.job.shuffle_buffer:
            rows = rows.shuffle(self.job.shuffle_buffer, self.job.seed)
        rows = rows.repeat() if params.is_training else rows
        return rows.batch(input_context.get_per_replica_batch_size(params.global_batch_size))

    def build_losses(self, labels: Any, model_outputs: Any, aux_losses: Any = None) -> Any:
        logits = tf.cast(model_outputs, tf.float32)
        if self.job.model == "tokens":
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        else:
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
        return tf.add_n([tf_utils.safe_mean(losses), *(aux_losses or ())])


def _defaults(job: Job) -> Any:
    kind = "adam" if isinstance(job.optimizer, Adam) else "sgd"
    rule = vars(job.optimizer) | {"global_clipnorm": job.clip}
    if job.weight_decay:
        kind, rule["weight_decay_rate"] = "adamw", job.weight_decay
        # The second is a clip of its own, which is on by default.
        rule |= {"exclude_from_weight_decay": ["bias"], "gradient_clip_norm": 0.0}
    rate: dict[str, Any] = {"type": "constant", "constant": {"learning_rate": job.rate}}
    if job.schedule:
        steps = {"boundaries": list(range(len(job.schedule) - 1)), "values": list(job.schedule)}
        rate = {"type": "stepwise", "stepwise": steps}
    settings = {
        "runtime.mixed_precision_dtype": job.precision,
        "task.train_data": {"is_training": True, "global_batch_size": job.batch_size},
        "task.validation_data.is_training": False,
        "task.validation_data.global_batch_size": job.validation_batch_size,
        "trainer": {
            "train_steps": job.steps,
            "steps_per_loop": job.steps_per_loop,
            "summary_interval": job.log_every,
            "checkpoint_interval": job.save_every,
            "max_to_keep": job.keep,
            "validation_interval": job.evaluate_every,
            "best_checkpoint_export_subdir": "best" if job.keep_best else "",
            "best_checkpoint_eval_metric": "validation_loss",
            "best_checkpoint_metric_comp": "lower",
        },
        _OPTIMIZER: {"type": kind, kind: rule},
        _RATE: rate,
    }
    if job.warmup:
        linear = {"warmup_steps": job.warmup}
        settings["trainer.optimizer_config.warmup"] = {"type": "linear", "linear": linear}
    config = config_definitions.ExperimentConfig()
    config.override(nested(settings))
    return config


def _parsed(defaults: Any, files: Sequence[Path], overrides: Settings) -> Any:
    """As `parse_configuration` does, for an experiment that is not in the registry."""
    text = json.dumps(nested(overrides)) if overrides else ""
    flags = train_utils.ParseConfigOptions("probe", list(map(str, files)), params_override=text)
    parser = train_utils.ExperimentParser(flags)
    parser.base_experiment = lambda: defaults
    params = parser.parse()
    params.validate()
    params.lock()
    return params


def _runner(job: Job, params: Any, mode: str, folder: Path, **actions: Any) -> Any:
    # TensorFlow takes up to a minute to free the iterators of many runs at once, as if it hung.
    gc.collect()
    tf_keras.utils.set_random_seed(job.seed)
    performance.set_mixed_precision_policy(params.runtime.mixed_precision_dtype)
    strategy = cpu_strategy(job.replicas)
    with strategy.scope():
        task = _ProbeTask(params.task, job)
    options = actions | {"enable_async_checkpointing": job.async_save}
    return train_lib.OrbitExperimentRunner(strategy, task, mode, params, str(folder), **options)


def _weights(model: Any) -> Arrays:
    return {name: variable.numpy() for name, variable in _variables(model).items()}


def _trained(job: Job, params: Any, folder: Path) -> Trained:
    losses: dict[int, float] = {}
    evaluations: dict[int, Metrics] = {}

    def after_loop(logs: Any) -> None:
        losses[int(runner.trainer.global_step.numpy())] = float(logs["training_loss"])

    def after_evaluation(logs: Any) -> None:
        evaluations[int(runner.trainer.global_step.numpy())] = {
            "loss": float(logs["validation_loss"])
        }

    train_utils.serialize_config(params, str(folder))
    mode = "train_and_eval" if job.evaluate_every else "train"
    runner = _runner(
        job, params, mode, folder, train_actions=[after_loop], eval_actions=[after_evaluation]
    )
    model, _ = runner.run()
    return Trained(
        step=int(runner.trainer.global_step.numpy()),
        weights=_weights(model),
        losses=losses,
        evaluations=evaluations,
        devices=devices_of(model.weights),
        replicas=runner.strategy.num_replicas_in_sync,
    )


def _evaluated(job: Job, folder: Path, times: int) -> Evaluated:
    results = []

    def record(logs: Any) -> None:
        results.append({"loss": float(logs["validation_loss"])} if logs else {})

    runner = _runner(job, _defaults(job), "eval", folder, eval_actions=[record])
    for _ in range(times):
        model, _ = runner.run()
    replicas = runner.strategy.num_replicas_in_sync
    return Evaluated(results=results, weights=_weights(model), replicas=replicas)


class ModelGardenTrainer(TrainerAdapter):
    packages = ("tf-models-official", "tensorflow", "tf-keras")
    # No `records` or `ranking`: the wheel lacks the folders with that code.
    capabilities = (
        *("schedule", "l2", "clip", "shuffle", "dropout", "replicas", "mixed_precision", "config"),
        *("checkpoint", "rotation", "best", "evaluate", "eval_from_checkpoint", "video_model"),
        *("adamw", "warmup", "token_model", "loss_scaling", "iterable", "async_save"),
    )
    conventions = Conventions(
        reported_loss="window",
        remainder="carried",
        gate_norm="after_sigmoid",
        output_gate_penalised=False,
        adam_counts_skips=True,
    )

    def train(self, job: Job, folder: Path) -> Trained:
        return self.train_configured(job, folder, [], {})

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        state = tf.train.get_checkpoint_state(str(folder))
        saved = {}
        for path in state.all_model_checkpoint_paths if state else ():
            model = _ProbeTask(None, job).build_model()
            tf.train.Checkpoint(model=model).read(path).expect_partial()
            saved[train_utils.read_global_step_from_checkpoint(path)] = _weights(model)
        return saved

    def best(self, job: Job, folder: Path) -> Arrays:
        (weights,) = self.checkpoints(job, folder / "best").values()
        return weights

    def evaluate(self, job: Job, times: int) -> Evaluated:
        with tempfile.TemporaryDirectory() as empty:
            return _evaluated(job, Path(empty), times)

    def evaluate_checkpoint(self, job: Job, folder: Path) -> Metrics:
        return _evaluated(job, folder, 1).results[0]

    def config_keys(self) -> Mapping[str, str]:
        return {
            "steps": "trainer.train_steps",
            "rate": f"{_RATE}.constant.learning_rate",
            "momentum": f"{_OPTIMIZER}.sgd.momentum",
        }

    def train_configured(
        self, job: Job, folder: Path, files: Sequence[Settings], overrides: Settings
    ) -> Trained:
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, f"{number}.yaml") for number in range(len(files))]
            for path, settings in zip(paths, files, strict=True):
                path.write_text(json.dumps(nested(settings)))
            params = _parsed(_defaults(job), paths, overrides)
        return _trained(job, params, folder)

    def train_recorded(self, job: Job, folder: Path, earlier: Path) -> Trained:
        return _trained(job, _parsed(_defaults(job), [earlier / "params.yaml"], {}), folder)

    def classify(
        self, model: VideoModel, weights: Arrays, batch: VideoBatch, training: bool, device: Device
    ) -> Classified:
        performance.set_mixed_precision_policy("float32")
        with tf.device("CPU"):
            return video.classify(model, weights, batch, training)
