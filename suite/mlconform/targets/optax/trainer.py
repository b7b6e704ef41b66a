"""Optax's transformations and Orbax's `CheckpointManager`, in the least loop that joins them."""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

from mlconform.contracts.trainer import (
    Adam,
    Arrays,
    Evaluated,
    Examples,
    Job,
    Metrics,
    Sgd,
    Trained,
    TrainerAdapter,
)

from .arrays import devices_of, to_numpy

_DECAYED = {"kernel": True, "bias": False}


@dataclasses.dataclass(frozen=True)
class _Rule:
    """The fields of a job that decide its update. Jobs that agree in them share a compilation."""

    optimizer: Sgd | Adam
    rate: float
    schedule: tuple[float, ...]
    warmup: int
    l2: float
    weight_decay: float
    clip: float | None
    accumulate: int

    @classmethod
    def of(cls, job: Job) -> "_Rule":
        return cls(*(getattr(job, field.name) for field in dataclasses.fields(cls)))


def _rate(rule: _Rule) -> Any:
    if rule.schedule:
        return lambda count: jnp.asarray(rule.schedule)[count]
    return optax.linear_schedule(0.0, rule.rate, rule.warmup) if rule.warmup else rule.rate


def _optimizer(rule: _Rule) -> Any:
    kind, rate = rule.optimizer, _rate(rule)
    if isinstance(kind, Sgd):
        return optax.sgd(rate, kind.momentum or None)
    settings = rate, kind.beta_1, kind.beta_2, kind.epsilon
    if rule.weight_decay:
        return optax.adamw(*settings, weight_decay=rule.weight_decay, mask=_DECAYED)
    return optax.adam(*settings)


def _transformation(rule: _Rule) -> Any:
    penalty = [optax.add_decayed_weights(rule.l2, _DECAYED)] if rule.l2 else []
    clipping = [optax.clip_by_global_norm(rule.clip)] if rule.clip else []
    chain = optax.chain(*penalty, *clipping, _optimizer(rule))
    return optax.MultiSteps(chain, rule.accumulate) if rule.accumulate > 1 else chain


def _mean_loss(weights: Any, inputs: Any, labels: Any) -> Any:
    logits = inputs @ weights["kernel"] + weights["bias"]
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()


def _updated(rule: _Rule, state: Any, gradients: Any) -> Any:
    updates, inner = _transformation(rule).update(gradients, state["optimizer"], state["weights"])
    return {"weights": optax.apply_updates(state["weights"], updates), "optimizer": inner}


_loss = jax.jit(_mean_loss)
_loss_and_gradients = jax.jit(jax.value_and_grad(_mean_loss))
_update = jax.jit(_updated, static_argnums=0)


def _batches(rows: Examples, size: int) -> Iterator[tuple[Any, Any]]:
    for at in range(0, len(rows), size):
        yield rows.inputs[at : at + size], rows.labels[at : at + size]


def _evaluate(job: Job, weights: Any) -> Metrics:
    batches = list(_batches(job.validation, job.validation_batch_size))
    losses = [float(_loss(weights, *batch)) for batch in batches]
    return {"loss": float(np.average(losses, weights=[len(inputs) for inputs, _ in batches]))}


def _initial_state(job: Job) -> Any:
    weights = jax.device_put(dict(job.weights), jax.devices()[0])
    state = {"weights": weights, "optimizer": _transformation(_Rule.of(job)).init(weights)}
    # Restored arrays are committed to a device, and `jit` would compile for both kinds.
    return jax.device_put(state, jax.devices()[0])


def _retention(job: Job) -> dict[str, Any]:
    if not job.keep_best:
        return {"max_to_keep": job.keep}
    loss = operator.itemgetter("loss")
    options: dict[str, Any] = {"best_fn": loss, "best_mode": "min"}
    if job.keep:
        # Beside `best_fn`, `max_to_keep` would keep the best ones only.
        policies = ocp.checkpoint_managers
        best = policies.BestN(
            get_metric_fn=loss, reverse=True, n=1, keep_checkpoints_without_metrics=False
        )
        options["preservation_policy"] = policies.AnyPreservationPolicy(
            [policies.LatestN(job.keep), best]
        )
    return options


def _manager(job: Job, folder: Path) -> Any:
    options = ocp.CheckpointManagerOptions(
        save_interval_steps=job.save_every or 1,
        enable_async_checkpointing=job.async_save,
        **_retention(job),
    )
    return ocp.CheckpointManager(folder, options=options)


def _restore(job: Job, manager: Any, step: int) -> Any:
    return manager.restore(step, args=ocp.args.StandardRestore(_initial_state(job)))


def _fit(job: Job, manager: Any = None) -> Trained:
    step = (manager and manager.latest_step()) or 0
    state, rule = _restore(job, manager, step) if step else _initial_state(job), _Rule.of(job)
    epochs = itertools.cycle(_batches(job.train, job.batch_size))
    losses: dict[int, float] = {}
    evaluations: dict[int, Metrics] = {}
    batches = itertools.islice(epochs, step * job.accumulate, job.steps * job.accumulate)
    for count, batch in enumerate(batches, 1):
        loss, gradients = _loss_and_gradients(state["weights"], *batch)
        state = _update(rule, state, gradients)
        if count % job.accumulate:
            continue
        step += 1
        losses[step] = float(loss)
        if job.evaluate_every and step % job.evaluate_every == 0:
            evaluations[step] = _evaluate(job, state["weights"])
        if manager:
            # The manager decides which steps to save, but it cannot know which is the last.
            args, is_last = ocp.args.StandardSave(state), step == job.steps
            manager.save(step, args=args, metrics=evaluations.get(step), force=is_last)
    return Trained(
        step=step,
        weights=to_numpy(state["weights"]),
        losses=losses,
        evaluations=evaluations,
        devices=devices_of(state["weights"]),
    )


class OptaxTrainer(TrainerAdapter):
    packages = ("optax", "orbax-checkpoint", "jax")
    # The evaluation is this module's own. It is declared only because `best` needs it.
    capabilities = (
        *("schedule", "warmup", "l2", "adamw", "clip", "accumulate"),
        *("checkpoint", "rotation", "async_save", "best", "evaluate"),
    )

    def train(self, job: Job, folder: Path) -> Trained:
        if not job.save_every:
            return _fit(job)
        with _manager(job, folder) as manager:
            return _fit(job, manager)

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        with _manager(job, folder) as manager:
            steps = manager.all_steps()
            return {step: to_numpy(_restore(job, manager, step)["weights"]) for step in steps}

    def best(self, job: Job, folder: Path) -> Arrays:
        with _manager(job, folder) as manager:
            return to_numpy(_restore(job, manager, manager.best_step())["weights"])

    def evaluate(self, job: Job, times: int) -> Evaluated:
        results = [_evaluate(job, dict(job.weights)) for _ in range(times)]
        return Evaluated(results=results, weights=job.weights)
