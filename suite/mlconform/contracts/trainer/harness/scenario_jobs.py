"""The features that scenarios combine, and the job that a set of them stands for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlconform.checking import Device, Scenario
from mlconform.contracts.trainer.harness import problems
from mlconform.contracts.trainer.harness.trainer import Trainer
from mlconform.contracts.trainer.job import Adam, Job


class _Feature(NamedTuple):
    needs: str | None
    changes: dict[str, Any]


_ADAM = {"optimizer": Adam(), "rate": 0.1}
# An epoch has six batches. Those without changes are read by name, here or in the check.
_FEATURES = {
    "adam": _Feature(None, _ADAM),
    "adamw": _Feature("adamw", _ADAM | {"weight_decay": 0.3}),
    "schedule": _Feature("schedule", {"schedule": problems.SCHEDULE}),
    "warmup": _Feature("warmup", {}),
    "l2": _Feature("l2", {"l2": 0.1}),
    "clip": _Feature("clip", {"clip": 0.2}),
    "accumulate": _Feature("accumulate", {}),
    "short-window": _Feature("accumulate", {"accumulate": 4}),
    "short-batch": _Feature(None, {"train": problems.examples(22)}),
    "loops": _Feature(None, {"steps_per_loop": 2}),
    "evaluate": _Feature("evaluate", {"evaluate_every": 4}),
    "best": _Feature("best", {"evaluate_every": 4, "keep_best": True}),
    "mid-window": _Feature("evaluate_mid_window", {"evaluate_every_batches": 13}),
    "save": _Feature("checkpoint", {}),
    "rotation": _Feature("rotation", {}),
    "async": _Feature("async_save", {"async_save": True}),
    "replicas": _Feature("replicas", {"replicas": 2}),
    "tokens": _Feature("token_model", {}),
    "masked": _Feature("masked_loss", {}),
    "loss-scale": _Feature("loss_scaling", {"loss_scale": 1024.0}),
    "iterable": _Feature("iterable", {"iterable": True}),
    "shuffle": _Feature("shuffle", {"shuffle_buffer": 24}),
    "dropout": _Feature("dropout", {"dropout": 0.3}),
}

CONFLICTS = [
    # What `Job` promises.
    *[("iterable", other) for other in ("shuffle", "replicas")],
    *[("mid-window", other) for other in ("evaluate", "best", "loops")],
    ("tokens", "l2"),
    # Sound trainers differ in whether the penalty is decayed, scaled or scored with the loss.
    *[("l2", other) for other in ("adamw", "short-window", "best")],
    # A trainer that counts its interval in batches evaluates between two updates there.
    ("short-window", "best"),
    # Replicas may run in threads, which would all be slowed.
    ("async", "replicas"),
]


def offered(trainer: Trainer, *groups: str) -> list[Sequence[str]]:
    """Each group is alternatives, such as "l2 clip", of which those without a capability go."""
    needs = {name: feature.needs for name, feature in _FEATURES.items()}
    return [
        [name for name in group.split() if not (need := needs.get(name)) or trainer.has(need)]
        for group in groups
    ]


def job_of(scenario: Scenario, device: Device, **fixed: Any) -> Job:
    changes: dict[str, Any] = {"steps": 12, "train": problems.examples(24), "seed": 3}
    for name, feature in _FEATURES.items():
        changes |= feature.changes if name in scenario else {}
    if "schedule" in scenario and "optimizer" in changes:
        # At rates near 1, Adam would blow float32's rounding up beyond the tolerance.
        changes["schedule"] = tuple(rate / 8 for rate in problems.SCHEDULE)
    changes["log_every"] = scenario.pick("log_every", [2, 4])
    if "warmup" in scenario:
        changes["warmup"] = scenario.pick("warmup", [5, 4, 7])
    if {"accumulate", "mid-window"} & set(scenario.features):
        changes.setdefault("accumulate", scenario.pick("accumulate", [2, 3]))
    if {"save", "rotation", "async", "best"} & set(scenario.features):
        changes["save_every"] = scenario.pick("save_every", [4, 2])
    if "rotation" in scenario:
        changes["keep"] = scenario.pick("keep", [2, 1])
    job = problems.probe(device, **changes | fixed)
    if "best" in scenario:
        # Against the first batch's labels the loss rises, so that the best is an early step.
        rows = problems.taken(job.train, np.arange(8) % 4)
        job = dataclasses.replace(job, validation=problems.labelled(rows.inputs, 1 - rows.labels))
    if "tokens" in scenario:
        return problems.with_tokens(job, masked="masked" in scenario)
    if "masked" in scenario:
        return dataclasses.replace(job, train=problems.unevenly_masked(len(job.train)))
    return job


def described(job: Job) -> str:
    """Its data, and each setting that is not the default."""
    settings = (
        f"{field.name}={f'({value[0]}, ...)' if field.name == 'schedule' else repr(value)}"
        for field in dataclasses.fields(job)
        if field.default is not dataclasses.MISSING
        and (value := getattr(job, field.name)) != field.default
    )
    kind = "examples" if job.train.mask.all() else "unevenly masked examples"
    return f"{len(job.train)} {kind} in batches of {job.batch_size}, with {', '.join(settings)}"
