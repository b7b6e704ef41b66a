"""The state of one process that trains on the rows of all ranks at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from mlconform.checking import Array, Arrays, widened
from mlconform.contracts.distributed.job import TIED, AdamW, Job
from mlconform.contracts.distributed.oracles.probe_model import loss_and_gradients

TOLERANCE = 1e-4
"""For weights near 1, after a dozen updates in float32."""


@dataclass(frozen=True)
class State:
    weights: Arrays
    average: Arrays
    moments: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    updates: int = 0
    """With those that were skipped."""
    steps: int = 0
    """Without them."""
    loss: float = np.nan
    norm: float = np.nan
    """Of the last gradient, before any clipping."""

    @classmethod
    def initial(cls, weights: Arrays) -> Self:
        wide = {name: widened(each) for name, each in weights.items()}
        return cls(wide, wide)

    def after_a_skip(self) -> Self:
        return replace(self, updates=self.updates + 1)

    def after(self, job: Job, rows: Sequence[int], *, average_copies_first: bool) -> Self:
        loss, gradients = loss_and_gradients(self.weights, job.train, rows)
        norm = float(np.sqrt(sum((each**2).sum() for each in gradients.values())))
        factor = min(1.0, job.clip / norm) if job.clip else 1.0
        weights, moments = dict(self.weights), {}
        for name, gradient in gradients.items():
            direction, moments[name] = self._direction(job, name, factor * gradient)
            weights[name] = weights[name] - job.rate * job.factor_at(self.steps) * direction
        weights[TIED[1]] = weights[TIED[0]]
        decay = 0.0 if average_copies_first and not self.steps else job.average or 0.0
        average = {n: decay * self.average[n] + (1 - decay) * each for n, each in weights.items()}
        return type(self)(weights, average, moments, self.updates + 1, self.steps + 1, loss, norm)

    def _direction(self, job: Job, name: str, gradient: Array) -> tuple[Array, tuple[Array, Array]]:
        rule, (mean, square) = job.optimizer, self.moments.get(name, (0 * gradient, 0 * gradient))
        if not isinstance(rule, AdamW):
            mean = rule.momentum * mean + gradient
            return mean, (mean, square)
        (first, second), count = rule.betas, self.steps + 1
        mean = first * mean + (1 - first) * gradient
        square = second * square + (1 - second) * gradient**2
        size = np.sqrt(square / (1 - second**count)) + rule.eps
        direction = mean / (1 - first**count) / size + rule.weight_decay * self.weights[name]
        return direction, (mean, square)
