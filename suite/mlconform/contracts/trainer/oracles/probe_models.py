"""The loss and the gradient of the linear model and of the token model, in float64."""

import numpy as np

from mlconform.checking import Array, Arrays, widened
from mlconform.contracts.trainer.job import Examples

Rows = Array | slice


def logits(weights: Arrays, inputs: Array) -> Array:
    if "embedding" in weights:
        return np.asarray(_hidden(weights, inputs) @ weights["embedding"].T + weights["bias"])
    return np.asarray(widened(inputs) @ widened(weights["kernel"]) + weights["bias"])


def loss(weights: Arrays, examples: Examples, rows: Rows = slice(None)) -> float:
    """NaN without a target."""
    scores, labels = logits(weights, examples.inputs[rows]), examples.labels[rows]
    mask = widened(examples.mask[rows])
    if "embedding" in weights:
        losses = -np.take_along_axis(_log_softmax(scores), labels[..., None], -1)[..., 0]
    else:
        losses = np.logaddexp(0, scores) - scores * labels
    return float((losses * mask).sum() / mask.sum()) if mask.any() else np.nan


def mean_of_batches(weights: Arrays, examples: Examples, size: int) -> float:
    starts = range(0, len(examples), size)
    return float(np.mean([loss(weights, examples, slice(at, at + size)) for at in starts]))


def gradient(weights: Arrays, examples: Examples, rows: Rows) -> dict[str, Array]:
    """Of the trained weights alone."""
    inputs, labels, mask = examples.inputs[rows], examples.labels[rows], examples.mask[rows]
    scores, shares = logits(weights, inputs), widened(mask) / mask.sum()
    if "embedding" not in weights:
        slopes = (np.exp(-np.logaddexp(0, -scores)) - labels) * shares
        return {"kernel": widened(inputs).T @ slopes, "bias": slopes.sum(axis=0)}
    one_hot = np.eye(len(weights["bias"]))
    slopes = (np.exp(_log_softmax(scores)) - one_hot[labels]) * shares[..., None]
    as_output = np.einsum("elc,elf->cf", slopes, _hidden(weights, inputs))
    as_input = np.einsum("elc,elf->cf", one_hot[inputs], slopes @ weights["embedding"])
    return {"embedding": as_output + as_input, "bias": slopes.sum(axis=(0, 1))}


def _hidden(weights: Arrays, ids: Array) -> Array:
    return np.asarray(widened(weights["embedding"])[ids] + weights["positions"])


def _log_softmax(scores: Array) -> Array:
    return np.asarray(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
