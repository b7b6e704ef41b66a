"""`Model.fit` on tf.data, with `BackupAndRestore` to resume and `TerminateOnNaN`."""

import csv
import gc
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import backend  # noqa: F401  # isort: skip

import keras
import tensorflow as tf

from mlconform.contracts.trainer import (
    Adam,
    Arrays,
    Conventions,
    Evaluated,
    Examples,
    Job,
    Trained,
    TrainerAdapter,
)
from mlconform.targets._shared.options import with_known_options
from mlconform.targets._shared.tensorflow_devices import cpu_strategy, devices_of

_BEST = "best.weights.h5"

gc.freeze()  # so that the collection before each run need not walk TensorFlow's modules


class _PerTarget(keras.losses.Loss):
    def call(self, labels: Any, logits: Any) -> Any:
        if labels.shape.rank < logits.shape.rank:
            return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels, "int32"), logits)
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)


class _TiedOutput(keras.layers.Layer):
    def __init__(self, embedding: Any, job: Job) -> None:
        super().__init__()
        self.embedding = embedding
        self.positions = self.add_weight(job.weights["positions"].shape, trainable=False)
        self.bias = self.add_weight([job.classes], name="bias")

    def call(self, vectors: Any) -> Any:
        tied = keras.ops.transpose(self.embedding.embeddings)
        return keras.ops.matmul(vectors + self.positions, tied) + self.bias


def _layers(job: Job) -> list[Any]:
    if job.model == "tokens":
        embedding = keras.layers.Embedding(job.classes, job.features)
        ids = keras.Input([len(job.weights["positions"])], dtype="int64")
        return [ids, embedding, _TiedOutput(embedding, job)]
    dense = keras.layers.Dense(
        job.classes,
        kernel_regularizer=keras.regularizers.L2(job.l2 / 2) if job.l2 else None,
        dtype="mixed_bfloat16" if job.precision == "bfloat16" else "float32",
    )
    return [keras.Input([job.features]), keras.layers.Dropout(job.dropout), dense]


def _variables(model: Any) -> dict[str, Any]:
    first, last = model.layers
    if isinstance(last, _TiedOutput):
        return {"embedding": first.embeddings, "positions": last.positions, "bias": last.bias}
    return {"kernel": last.kernel, "bias": last.bias}


class _PerUpdate(keras.optimizers.schedules.LearningRateSchedule):
    """As documented, Keras gives a schedule the count of micro-batches."""

    def __init__(self, schedule: Any, accumulate: int) -> None:
        self._schedule = schedule
        self._accumulate = accumulate

    def __call__(self, step: Any) -> Any:
        return self._schedule(step // self._accumulate)


def _rate(job: Job) -> Any:
    if job.schedule:
        return _PerUpdate(lambda update: tf.gather(job.schedule, update), job.accumulate)
    if job.warmup:
        options = {"alpha": 1, "warmup_target": job.rate, "warmup_steps": job.warmup}
        return _PerUpdate(keras.optimizers.schedules.CosineDecay(0.0, 1, **options), job.accumulate)
    return job.rate


def _optimizer(job: Job) -> Any:
    rate = _rate(job)
    kind = keras.optimizers.Adam if isinstance(job.optimizer, Adam) else keras.optimizers.SGD
    window = job.accumulate if job.accumulate > 1 else None
    options = {"global_clipnorm": job.clip, "gradient_accumulation_steps": window}
    options["loss_scale_factor"] = job.static_loss_scale
    if job.weight_decay:
        optimizer = keras.optimizers.AdamW(rate, job.weight_decay, **vars(job.optimizer), **options)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
    else:
        optimizer = kind(rate, **vars(job.optimizer), **options)
    if job.loss_scale:
        return keras.optimizers.LossScaleOptimizer(optimizer, job.loss_scale)
    return optimizer


def _model(job: Job) -> Any:
    keras.utils.set_random_seed(job.seed)
    strategy = cpu_strategy(job.replicas) if job.replicas > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        model = keras.Sequential(_layers(job))
        for name, variable in _variables(model).items():
            variable.assign(job.weights[name])
        is_masked = not (job.train.mask.all() and job.validation.mask.all())
        loss = _PerTarget(reduction="mean_with_sample_weight") if is_masked else _PerTarget()
        model.compile(_optimizer(job), loss, steps_per_execution=job.steps_per_loop)
    return model


def _step(model: Any) -> int:
    return int(model.optimizer.iterations.numpy())


def _weights(model: Any) -> Arrays:
    return {name: variable.numpy() for name, variable in _variables(model).items()}


def _loaded(job: Job, path: Path) -> Any:
    model = _model(job)
    with model.distribute_strategy.scope():
        model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    return model


def _batches(job: Job, examples: Examples, size: int, shuffle_buffer: int = 0) -> Any:
    rows = tf.data.Dataset.from_tensor_slices((examples.inputs, examples.labels, examples.mask))
    # After a filter, tf.data no longer knows the length.
    rows = rows.filter(lambda *row: True) if job.iterable else rows
    return (rows.shuffle(shuffle_buffer, job.seed) if shuffle_buffer else rows).batch(size)


def _epochs(job: Job) -> tuple[dict[str, Any], int | str]:
    """The arguments of `fit`, and the `save_freq`.

    Keras stops, evaluates and resumes only between epochs, so an epoch is cut to the intervals.
    A run that ends between two saves has no such epoch, and counts batches to its next save.
    """
    if job.epochs:
        return {"epochs": job.epochs}, "epoch"
    total, save = job.steps * job.accumulate, (job.save_every or 0) * job.accumulate
    evaluate = job.evaluate_every_batches or (job.evaluate_every or 0) * job.accumulate
    ends_on_a_save = save and total % save == 0
    length = math.gcd(save if ends_on_a_save else total, evaluate)
    options = {"steps_per_epoch": length, "validation_freq": evaluate // length or 1}
    return options | {"epochs": total // length}, "epoch" if ends_on_a_save else save


def _lowest_logged(log: Path) -> float | None:
    rows = csv.DictReader(log.read_text().splitlines() if log.exists() else ())
    scores = (row["val_loss"] for row in rows)
    return min((float(score) for score in scores if score not in ("NA", "nan")), default=None)


def _savers(job: Job, folder: Path, save_freq: int | str) -> list[Any]:
    options = {"double_checkpoint": True, "delete_checkpoint": False}
    savers = [
        with_known_options(keras.callbacks.BackupAndRestore, str(folder), save_freq, **options)
    ]
    if job.keep_best:
        log, options = folder / "log.csv", {"save_best_only": True, "save_weights_only": True}
        # After a restart, the user has to tell it the score to beat.
        best = keras.callbacks.ModelCheckpoint(
            folder / _BEST, initial_value_threshold=_lowest_logged(log), **options
        )
        savers += [best, keras.callbacks.CSVLogger(log, append=True)]
    return savers


class KerasTrainer(TrainerAdapter):
    packages = ("keras", "tensorflow")
    capabilities = (
        *("schedule", "l2", "clip", "accumulate", "shuffle", "dropout", "replicas"),
        *("checkpoint", "best", "evaluate", "mixed_precision", "masked_loss"),
        *("adamw", "warmup", "token_model", "loss_scaling", "epochs", "iterable"),
        *("evaluate_mid_window", "static_loss_scaling"),
    )
    conventions = Conventions(reported_loss="running")

    def train(self, job: Job, folder: Path) -> Trained:
        # TensorFlow takes up to a minute to free the iterators of many runs at once, as if it hung.
        gc.collect()
        model, (epochs, save_freq) = _model(job), _epochs(job)
        losses, evaluations = {}, {}

        def after_batch(batch: int, logs: Any) -> None:
            # The running mean starts again with each epoch.
            if epochs["epochs"] == 1 and not job.save_every and (batch + 1) % job.accumulate == 0:
                losses[(batch + 1) // job.accumulate] = float(logs["loss"])

        def after_epoch(epoch: int, logs: Any) -> None:
            if "val_loss" in logs:
                evaluations[_step(model)] = {"loss": logs["val_loss"]}

        callbacks = [
            with_known_options(keras.callbacks.TerminateOnNaN, raise_error=True),
            keras.callbacks.LambdaCallback(
                on_train_batch_end=after_batch, on_epoch_end=after_epoch
            ),
        ]
        batches = _batches(job, job.train, job.batch_size, job.shuffle_buffer)
        validation = _batches(job, job.validation, job.validation_batch_size)
        # In the scope, as Keras's guide advises, since a restore makes the optimiser's variables.
        with model.distribute_strategy.scope():
            model.fit(
                batches if job.epochs else batches.repeat(),
                validation_data=validation
                if job.evaluate_every or job.evaluate_every_batches
                else None,
                callbacks=callbacks + (_savers(job, folder, save_freq) if job.save_every else []),
                shuffle=False,
                verbose=0,
                **epochs,
            )
        return Trained(
            step=_step(model),
            weights=_weights(model),
            losses=losses,
            evaluations=evaluations,
            devices=devices_of(variable.value for variable in model.trainable_variables),
            replicas=model.distribute_strategy.num_replicas_in_sync,
        )

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        models = (_loaded(job, path) for path in folder.glob("latest.weights.h5"))
        return {_step(model): _weights(model) for model in models}

    def best(self, job: Job, folder: Path) -> Arrays:
        return _weights(_loaded(job, folder / _BEST))

    def evaluate(self, job: Job, times: int) -> Evaluated:
        model, batches = _model(job), _batches(job, job.validation, job.validation_batch_size)
        return Evaluated(
            results=[model.evaluate(batches, return_dict=True, verbose=0) for _ in range(times)],
            weights=_weights(model),
            replicas=model.distribute_strategy.num_replicas_in_sync,
        )
