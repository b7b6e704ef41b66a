"""Training of the probe problem, in float64."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlconform.checking import Array, Arrays, is_close, require, widened
from mlconform.contracts.trainer.job import Adam, Job
from mlconform.contracts.trainer.oracles.probe_models import gradient, loss
from mlconform.contracts.trainer.protocol import Conventions

# A few roundings of float32, on weights and losses near 1.
ROUNDING = 1e-6
LOSS_TOLERANCE = 20 * ROUNDING


def tolerance(job: Job) -> float:
    return ROUNDING * (job.steps + 10)


@dataclass(frozen=True)
class Run:
    weights: list[Arrays]
    """By the number of updates done, from 0."""
    losses: list[float]
    batch_losses: list[list[float]]
    """Of each update's micro-batches."""
    norms: list[float]
    """Of each update's gradient, before the clip."""

    def require_movement(self, since: int = 0) -> None:
        still = any(
            is_close(got=after, expected=before, tolerance=1000 * ROUNDING)
            for before, after in itertools.pairwise(self.weights[since:])
        )
        require(not still, "every update changes the expected weights")


def windows(job: Job, conventions: Conventions) -> Iterator[tuple[list[Array], float]]:
    """The micro-batches of each update, unshuffled, and the factor on their mean gradient."""
    size, rows, window = job.batch_size, list[int](), list[Array]()
    for _ in range(job.epochs) if job.epochs else itertools.count():
        rows += range(len(job.train))
        while len(rows) >= size or (rows and conventions.remainder == "kept"):
            window, rows = [*window, np.array(rows[:size])], rows[size:]
            if len(window) == job.accumulate:
                yield window, 1.0
                window = []
        if conventions.remainder == "dropped":
            rows = []
        if window and conventions.short_window != "carried":
            if conventions.short_window != "dropped":
                is_scaled = conventions.short_window == "scaled"
                yield window, len(window) / job.accumulate if is_scaled else 1.0
            window = []


def updates_in(epochs: int, job: Job, conventions: Conventions) -> int:
    return len(list(windows(dataclasses.replace(job, epochs=epochs), conventions)))


def penalty(job: Job, weights: Arrays, conventions: Conventions) -> float:
    return (
        job.l2 / 2 * sum(float(np.square(weights[n]).sum()) for n in _penalised(job, conventions))
    )


def train(job: Job, conventions: Conventions, *, by_batch: bool = False, skipped: int = 0) -> Run:
    """With `by_batch`, the micro-batches of an update count equally, and not their targets.

    `skipped` updates came before the run, and left no trace but in Adam's count, if so declared.
    """
    weights = {name: widened(value) for name, value in job.weights.items()}
    optimizer, run = _Optimizer(job), Run([weights], [], [], [])
    counted = skipped * conventions.adam_counts_skips
    ahead = bool(job.warmup) and not conventions.warmup_starts_at_zero
    for update, (window, factor) in zip(range(job.steps), windows(job, conventions), strict=False):
        parts = window if by_batch else [np.concatenate(window)]
        each = [gradient(weights, job.train, rows) for rows in parts]
        slopes = {name: factor * np.mean([one[name] for one in each], axis=0) for name in each[0]}
        slopes |= {n: slopes[n] + job.l2 * weights[n] for n in _penalised(job, conventions)}
        norm = float(np.sqrt(sum(np.square(slope).sum() for slope in slopes.values())))
        share = min(1.0, job.clip / norm) if job.clip else 1.0
        extra = penalty(job, weights, conventions)
        run.losses.append(float(np.mean([loss(weights, job.train, p) for p in parts])) + extra)
        run.batch_losses.append([loss(weights, job.train, rows) + extra for rows in window])
        run.norms.append(norm)
        weights = dict(weights)
        for name, slope in slopes.items():
            decay = 0.0 if name == "bias" else job.weight_decay
            move = optimizer.step(name, share * slope, update + counted) + decay * weights[name]
            rate = job.rate_at(update + ahead) * (job.bias_factor if name == "bias" else 1.0)
            weights[name] = weights[name] - rate * move
        run.weights.append(weights)
    return run


def _penalised(job: Job, conventions: Conventions) -> list[str]:
    return ["kernel", "bias"][: 1 + conventions.bias_penalised] if job.l2 else []


class _Optimizer:
    def __init__(self, job: Job) -> None:
        self._rule = job.optimizer
        self._first = {name: np.zeros(value.shape) for name, value in job.weights.items()}
        self._second = dict(self._first)

    def step(self, name: str, slope: Array, update: int) -> Array:
        rule = self._rule
        if not isinstance(rule, Adam):
            self._first[name] = rule.momentum * self._first[name] + slope
            return self._first[name]
        self._first[name] = rule.beta_1 * self._first[name] + (1 - rule.beta_1) * slope
        self._second[name] = rule.beta_2 * self._second[name] + (1 - rule.beta_2) * slope**2
        mean = self._first[name] / (1 - rule.beta_1 ** (update + 1))
        square = self._second[name] / (1 - rule.beta_2 ** (update + 1))
        return np.asarray(mean / (np.sqrt(square) + rule.epsilon))
