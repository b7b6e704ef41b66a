"""Training jobs that are just long enough to show a fault."""

import dataclasses
import math

import numpy as np

from mlconform.checking import Arrays, Device, Vacuous, assert_present
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.oracles.recurrence import rounding_error
from mlconform.contracts.ema.protocol import Job, Schedule
from mlconform_fixtures.datasets import random_samples

_PROBE = {"weight": np.zeros((1, 2)), "bias": np.zeros(1)}
_MOST_UPDATES = 2048


def job_with(
    ema: Ema, device: Device, schedule: Schedule, blends: int, batches: int = 4, accumulate: int = 1
) -> Job:
    """A job that is long enough for `blends` real updates."""
    ticks_per_epoch = 1 if ema.conventions.clock == "epoch" else batches // accumulate
    return Job(
        schedule=schedule,
        device=device,
        folder=ema.folder(),
        samples=random_samples(batches),
        epochs=math.ceil(ema.decays(schedule).calls_for(blends) / ticks_per_epoch),
        weight=0.5,
        bias=0.25,
        learning_rate=0.125,
        accumulate=accumulate,
    )


def describe(job: Job) -> str:
    skipped = np.flatnonzero(np.isnan(job.samples).any(axis=(1, 2))) + 1
    options = [
        f"epochs of length {len(job.samples)}",
        *([f"{job.accumulate} batches per step"] if job.accumulate > 1 else []),
        *([f"NaN in the batches {skipped.tolist()}"] if job.skip_nonfinite else []),
        *(["validation after each epoch"] if job.validate else []),
    ]
    return f"{job.schedule}, {', '.join(options)}"


def probe_tensors(arrays: Arrays) -> Arrays:
    assert_present(got=arrays, expected=_PROBE, when="after training")
    return {name: arrays[name] for name in _PROBE}


def between_runs(weights: Arrays, job: Job) -> Arrays:
    """Two runs of one job do the same arithmetic, so rounding does not add up between them."""
    return {
        name: rounding_error("float32", np.abs(values) + job.learning_rate)
        for name, values in weights.items()
    }


def ticks_per_epoch(ema: Ema, job: Job) -> int:
    return ema.simulate(dataclasses.replace(job, epochs=1)).ticks


def steps_per_epoch(job: Job) -> int:
    return int(np.isfinite(job.samples).all(axis=(1, 2)).sum()) // job.accumulate


def lasting(ema: Ema, job: Job, blends: int) -> Job:
    """It ends with the epoch of that update, and with a bias of 0, where float32 is finest."""
    epochs = math.ceil(ema.decays(job.schedule).calls_for(blends) / ticks_per_epoch(ema, job))
    bias = epochs * steps_per_epoch(job) * job.learning_rate
    return dataclasses.replace(job, epochs=epochs, bias=bias)


def showing_a_lost_average(ema: Ema, job: Job, least_epochs: int) -> Job:
    """Early in a ramp the average forgets so quickly that losing it would leave no trace."""
    blends = 2
    while (blends := math.ceil(1.3 * blends)) < _MOST_UPDATES:
        job = lasting(ema, job, blends)
        if job.epochs >= least_epochs and _remembers_the_last_checkpoint(ema, job):
            return job
    raise Vacuous(f"No run of up to {_MOST_UPDATES} updates would show that the average was lost.")


def _remembers_the_last_checkpoint(ema: Ema, job: Job) -> bool:
    ticks = ticks_per_epoch(ema, job)
    calls = range((job.epochs - 1) * ticks + 1, job.epochs * ticks + 1)
    decays = map(ema.decays(job.schedule).at, calls)
    remembered = math.prod(decay for decay in decays if decay is not None)
    if remembered < rounding_error("float32", np.ones(())):
        return False
    saved = ema.simulate(dataclasses.replace(job, epochs=job.epochs - 1))
    tolerance = between_runs(ema.simulate(job).live, job)
    lags = {name: abs(saved.average[name] - saved.live[name]) for name in saved.average}
    return any((remembered * lag > 4 * tolerance[name]).any() for name, lag in lags.items())
