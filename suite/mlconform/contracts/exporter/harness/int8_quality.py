"""How closely a quantised or half-precision predictor matches the eager model."""

import numpy as np

from mlconform.checking import Arrays, require
from mlconform.contracts.exporter.harness.samples import Samples, ends_of
from mlconform.contracts.exporter.oracles.detections import overlapping_pairs, share_of_overlap
from mlconform.contracts.exporter.oracles.matching import Matcher
from mlconform.contracts.exporter.protocol import Predictor

INPUTS = 24
_LEAST_IOU = 0.5


def share_matched(predictor: Predictor, matcher: Matcher, samples: Samples) -> float:
    """The share of the detections that match or, for other models, of the output values."""
    ends = ends_of(matcher.form)
    matched = due = 0
    for seed in range(INPUTS):
        inputs = samples.inputs(seed, ends[seed] if seed < len(ends) else None, (seed + 3) % 5)
        got, expected = matcher.unpadded(predictor(inputs)), samples.eager(inputs)
        matcher.assert_well_formed(got=got, expected=expected, when=f"on input {seed}")
        good, all_told = _count(matcher, got, expected)
        matched, due = matched + good, due + all_told
    require(due, "the eager model finds something")
    return matched / due


def _count(matcher: Matcher, got: Arrays, expected: Arrays) -> tuple[int, int]:
    if not matcher.per_detection:
        near = [matcher.are_near(got[name], due) for name, due in expected.items()]
        return sum(int(np.count_nonzero(each)) for each in near), sum(each.size for each in near)
    pairs = [
        (own, row)
        for own, row in overlapping_pairs(got, expected, _LEAST_IOU)
        if "masks" not in expected
        or share_of_overlap(got["masks"][row], expected["masks"][own]) >= _LEAST_IOU
    ]
    return len(pairs), max(len(got["scores"]), len(expected["scores"]))
