"""The probe's weights and rows, and jobs made of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mlconform.checking import Arrays
from mlconform.contracts.distributed.job import MASKED, TIED, AdamW, Job, Rows

# Only the hidden size divides among 2, 3 and 4 ranks, which tensor parallelism needs.
VOCABULARY, WIDTH, POSITIONS, HIDDEN = 11, 5, 4, 12

ADAMW: dict[str, Any] = {"optimizer": AdamW(), "rate": 0.03}
SCHEDULE = tuple(0.3 + 0.7 * (update * 5 % 7) / 6 for update in range(24))
CLIP = 0.2
LOSS_SCALE = 2.0**14


def weights(seed: int = 0, hidden: int = HIDDEN) -> Arrays:
    shapes = {
        "embedding.weight": (VOCABULARY, WIDTH),
        "positions": (POSITIONS, WIDTH),
        **dict.fromkeys(("gain", "norm.weight", "norm.bias", "block.down.bias"), (WIDTH,)),
        "block.up.weight": (hidden, WIDTH),
        "block.up.bias": (hidden,),
        "block.down.weight": (WIDTH, hidden),
        "branch.weight": (1, WIDTH),
    }
    random = np.random.default_rng(seed)
    drawn = {name: random.uniform(-0.6, 0.6, shape) for name, shape in shapes.items()}
    drawn["gain"] += 1
    drawn["norm.weight"] += 1
    drawn["block.down.weight"] *= HIDDEN / hidden
    drawn[TIED[1]] = drawn[TIED[0]]
    return {name: each.astype(np.float32) for name, each in drawn.items()}


def rows(count: int, targets: Sequence[int] = (3,), seed: int = 1) -> Rows:
    """The rows have as many targets as `targets` says, in turn, and at changing positions."""
    random = np.random.default_rng(seed)
    input_ids, labels = random.integers(VOCABULARY, size=(2, count, POSITIONS))
    places = (np.arange(POSITIONS) + np.arange(count)[:, None]) % POSITIONS
    labels[places >= np.resize(targets, count)[:, None]] = MASKED
    return Rows(input_ids, labels, np.ones(count, bool))


def with_batches(job: Job, count: int, targets: Sequence[int] = (3,)) -> Job:
    """With rows for exactly so many whole batches per rank and epoch."""
    return replace(job, train=rows(count * job.batch_size * job.data_ranks, targets))


def with_a_rare_branch(job: Job) -> Job:
    """Only the first row of each update uses it."""
    window = job.batch_size * job.data_ranks * job.accumulate
    uses_branch = np.arange(len(job.train)) % window == 0
    train = replace(job.train, uses_branch=uses_branch)
    return replace(job, train=train, has_unused_parameters=True)


def restarted(job: Job, **changes: Any) -> Job:
    """With initial weights that show in the result, unless a checkpoint replaces them."""
    return replace(job, weights=weights(7), **changes)


def described(job: Job) -> str:
    unset = Job(layout=job.layout, ranks=0, device=job.device, weights={}, train=job.train)
    plain = ("ranks", "weights", "train", "validation", "rate", "schedule", "optimizer")
    settings = [
        f"{name}={value}"
        for name, value in vars(job).items()
        if name not in plain and value != getattr(unset, name)
    ]
    words = [type(job.optimizer).__name__, *["a schedule"] * bool(job.schedule), *settings]
    words += [f"{len(job.validation)} validation rows"] if job.validation else []
    data = f"{len(job.train)} rows in {job.batches_per_epoch} batch(es) per rank"
    return f"{job.layout} on {job.ranks} rank(s), {data}, {', '.join(words)}"
