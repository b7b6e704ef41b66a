"""Seeded instances of the probe problem."""

import dataclasses
from typing import Any

import numpy as np

from mlconform.checking import Array, Arrays, Device
from mlconform.contracts.trainer.job import Examples, Job
from mlconform.contracts.trainer.oracles.probe_models import logits

FEATURES, CLASSES = 5, 3
VOCABULARY, LENGTH = 7, 6
# Unlike any formula, so that no neighbour's value can stand in for an update's own.
SCHEDULE = (0.1, 0.7, 0.3, 0.9, 0.2, 0.6, 0.15, 0.8, 0.4, 1.0, 0.25, 0.5, 0.35)


def labelled(inputs: Array, labels: Array, mask: Array | None = None) -> Examples:
    mask = np.ones(labels.shape) if mask is None else mask
    return Examples(*(np.array(part, np.float32) for part in (inputs, labels, mask)))


def examples(
    count: int, seed: int = 0, features: int = FEATURES, classes: int = CLASSES
) -> Examples:
    random = np.random.default_rng([seed, 1])
    return labelled(
        random.normal(size=(count, features)), random.integers(2, size=(count, classes))
    )


def ever_harder(count: int) -> Examples:
    """The later an example, the larger its loss, so that one more or less shows in the mean."""
    inputs = examples(count, seed=1).inputs * np.linspace(0.5, 3, count)[:, None]
    inputs[-1] *= 4
    return labelled(inputs, logits(weights(), inputs) < 0)


def unevenly_masked(count: int) -> Examples:
    """Batches of 4 hold 10 and 5 targets in turn, and no split in two is even."""
    rows = examples(count)
    kept = np.resize([3, 3, 3, 1, 1, 1, 1, 2], count)
    places = (np.arange(CLASSES) + np.arange(count)[:, None]) % CLASSES
    return labelled(rows.inputs, rows.labels, places < kept[:, None])


def weights(seed: int = 0, features: int = FEATURES, classes: int = CLASSES) -> Arrays:
    random = np.random.default_rng([seed, 2])
    kernel = random.normal(0, features**-0.5, (features, classes))
    bias = random.normal(0, 0.5, classes)
    return {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}


def sentences(count: int, seed: int = 0, *, masked: bool = False) -> Examples:
    """A mask hides a prompt and padding, so that batches of 4 hold 16 and 6 targets in turn."""
    ids = np.random.default_rng([seed, 3]).integers(VOCABULARY, size=(count, LENGTH + 1))
    ends = np.resize([5, 5, 4, 2, 1, 1, 1, 3], count)[:, None]
    is_target = (np.arange(LENGTH) > 0) & (np.arange(LENGTH) <= ends)
    mask = (is_target | (not masked)).astype(np.float32)
    return Examples(ids[:, :-1].copy(), ids[:, 1:].copy(), mask)


def token_weights(seed: int = 0) -> Arrays:
    random = np.random.default_rng([seed, 4])
    shapes = {"embedding": (VOCABULARY, FEATURES), "positions": (LENGTH, FEATURES)}
    every = shapes | {"bias": (VOCABULARY,)}
    return {name: random.normal(0, 0.4, shape).astype(np.float32) for name, shape in every.items()}


def with_tokens(job: Job, *, masked: bool = False) -> Job:
    return dataclasses.replace(
        job,
        model="tokens",
        weights=token_weights(),
        train=sentences(len(job.train), masked=masked),
        validation=sentences(len(job.validation), seed=1),
    )


def taken(rows: Examples, numbers: Array) -> Examples:
    return Examples(rows.inputs[numbers], rows.labels[numbers], rows.mask[numbers])


def with_equal_batches(job: Job, count: int) -> Job:
    """An epoch repeats one batch, so that the position in the data cannot matter."""
    numbers = np.tile(np.arange(job.batch_size), count)
    return dataclasses.replace(job, train=taken(job.train, numbers))


def with_nan(rows: Examples, row: int) -> Examples:
    inputs = rows.inputs.copy()
    inputs[row, 0] = np.nan
    return dataclasses.replace(rows, inputs=inputs)


def probe(device: Device, **changes: Any) -> Job:
    """Two and a half epochs of four whole batches, unless `changes` say otherwise."""
    job = Job(
        weights=weights(),
        train=examples(16),
        validation=examples(8, seed=1),
        steps=10,
        batch_size=4,
        validation_batch_size=4,
        device=device,
    )
    return dataclasses.replace(job, **changes)


def full_batches(
    device: Device, features: int = FEATURES, classes: int = CLASSES, **changes: Any
) -> Job:
    """Each batch is all of the data, so that the position in the data cannot matter."""
    job = probe(
        device,
        weights=weights(0, features, classes),
        train=examples(4, 0, features, classes),
        validation=examples(4, 1, features, classes),
    )
    return dataclasses.replace(job, **changes)


def overfitting(device: Device, **changes: Any) -> Job:
    """Training says always yes and validation three times in four, so its loss falls and rises."""
    inputs, labels = np.ones((4, FEATURES)), np.ones((4, CLASSES))
    return probe(
        device,
        weights={name: np.zeros_like(values) for name, values in weights().items()},
        train=labelled(inputs, labels),
        validation=labelled(inputs, labels * (np.arange(4) > 0)[:, None]),
        rate=0.45,
        **changes,
    )


def one_hot(device: Device, count: int, **changes: Any) -> Job:
    """Each example has a kernel row to itself, and at this rate each use adds the same to it."""
    rows = labelled(np.eye(count), np.ones((count, 1)))
    zeros = {"kernel": np.zeros((count, 1), np.float32), "bias": np.zeros(1, np.float32)}
    return probe(device, weights=zeros, train=rows, validation=rows, rate=1e-4, **changes)


def uses(job: Job, trained: Arrays) -> Array:
    """For a `one_hot` job with whole batches, how often each example was used."""
    return np.asarray(np.round(trained["kernel"][:, 0] / (job.rate * 0.5 / job.batch_size), 1))


def ranked(device: Device, count: int = 24, classes: int = 32) -> Job:
    """The logits are the inputs, all distinct and far apart, and they lean towards the labels."""
    random = np.random.default_rng(3)
    labels = random.random((count, classes)) < 0.12
    labels[np.arange(count), np.arange(count) % 7] = True
    labels[1, :26] = True  # more labels than the 20 best
    labels[:, -2:] = False
    order = np.argsort((random.normal(size=labels.shape) + labels).ravel()).argsort()
    return _scored(device, np.linspace(-3, 3, order.size)[order].reshape(labels.shape), labels)


def sparsely_ranked(device: Device, count: int = 24, classes: int = 600) -> Job:
    """As in YouTube-8M: many classes, and from one to four labels, some of them near rank 20."""
    random, leaders = np.random.default_rng(4), 24
    logits = random.uniform(-6, -4, (count, classes))
    leading = random.permutation(np.linspace(-3, 3, count * leaders)).reshape(count, leaders)
    labels = np.zeros(logits.shape)
    ranks = [[0], [1], [0, 1, 19], [0, 2, 20], [18, 21], [1, 2, 3, 19]]
    for video, scores in enumerate(leading):
        chosen = random.choice(classes, leaders, replace=False)
        logits[video, chosen] = np.sort(scores)[::-1]
        labels[video, chosen[ranks[video % len(ranks)]]] = 1
    return _scored(device, logits, labels)


def one_video(device: Device) -> Job:
    """Fewer classes than the 20 that are ranked, and the only label is the last of them."""
    return _scored(device, np.array([[1, -2, 0.5, -1]]), np.array([[0, 1, 0, 0]]))


def _scored(device: Device, logits: Array, labels: Array) -> Job:
    rows, classes = labelled(logits, labels), labels.shape[1]
    identity = {"kernel": np.eye(classes, dtype=np.float32), "bias": np.zeros(classes, np.float32)}
    return probe(device, weights=identity, train=rows, validation=rows)
