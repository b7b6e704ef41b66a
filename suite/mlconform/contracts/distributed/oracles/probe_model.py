"""The probe's loss, and its gradient by hand."""

from collections.abc import Sequence

import numpy as np

from mlconform.checking import Array, Arrays
from mlconform.contracts.distributed.job import MASKED, Rows

_NORM_EPSILON = 1e-5


def loss_and_gradients(
    weights: Arrays, rows: Rows, numbers: Sequence[int]
) -> tuple[float, dict[str, Array]]:
    """Of the mean over all targets of these rows. The tied tensor has one gradient."""
    chosen, length = list(numbers), rows.input_ids.shape[1]
    ids, labels = rows.input_ids[chosen].ravel(), rows.labels[chosen].ravel()
    uses_branch = np.repeat(rows.uses_branch[chosen], length)[:, None]
    embedding, branch = weights["embedding.weight"], weights["branch.weight"]
    up, down = weights["block.up.weight"], weights["block.down.weight"]

    first = (embedding[ids] + np.tile(weights["positions"], (len(chosen), 1))) * weights["gain"]
    deviation = np.sqrt(first.var(axis=1, keepdims=True) + _NORM_EPSILON)
    standard = (first - first.mean(axis=1, keepdims=True)) / deviation
    normed = standard * weights["norm.weight"] + weights["norm.bias"]
    hidden = np.tanh(normed @ up.T + weights["block.up.bias"])
    second = first + hidden @ down.T + weights["block.down.bias"]
    gate = np.tanh(second @ branch.T)
    third = second + gate * uses_branch
    logits = third @ embedding.T
    logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    is_target = (labels != MASKED)[:, None]
    truth = labels[:, None] == np.arange(len(embedding))
    loss = -float(logs[truth].sum() / is_target.sum())

    d_logits = (np.exp(logs) - truth) * is_target / is_target.sum()
    d_third = d_logits @ embedding
    d_gate = d_third.sum(axis=1, keepdims=True) * uses_branch * (1 - gate**2)
    d_second = d_third + d_gate @ branch
    d_hidden = d_second @ down * (1 - hidden**2)
    d_normed = d_hidden @ up
    d_standard = d_normed * weights["norm.weight"]
    along = standard * (d_standard * standard).mean(axis=1, keepdims=True)
    d_first = d_second + (d_standard - d_standard.mean(axis=1, keepdims=True) - along) / deviation
    d_embedding = d_logits.T @ third
    np.add.at(d_embedding, ids, d_first * weights["gain"])
    return loss, {
        "embedding.weight": d_embedding,
        "norm.weight": (d_normed * standard).sum(axis=0),
        "norm.bias": d_normed.sum(axis=0),
        "block.up.weight": d_hidden.T @ normed,
        "block.up.bias": d_hidden.sum(axis=0),
        "block.down.weight": d_second.T @ hidden,
        "block.down.bias": d_second.sum(axis=0),
        "branch.weight": d_gate.T @ second,
    }
