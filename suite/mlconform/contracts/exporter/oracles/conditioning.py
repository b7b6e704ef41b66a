"""What may be asked of an artifact on an edge input, where rounding can decide the answer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlconform.checking import Array, Arrays, assert_close, assert_present, widened
from mlconform.contracts.exporter.oracles.edge_inputs import Edge, Input
from mlconform.contracts.exporter.oracles.matching import Matcher

# Multiples of the format's tolerance, which was declared for ordinary inputs.
_NUDGE, _ALLOWED = 0.1, 30
_LOOSEST = 0.1
_PAIRS_OF_NUDGES = 4
_SMALLEST_SHARE = 0.01
_TIMES_THE_SPREAD = 10
_HALF_PRECISION = 1e-3
_MOST_RANKED = 1e6


@dataclass(frozen=True)
class EdgeOracle:
    eager: Callable[[Arrays], Arrays | None]
    """It gives None for inputs that the model refuses."""
    usual_inputs: Sequence[Arrays]
    matcher: Matcher

    @functools.cached_property
    def _usual_answers(self) -> list[Arrays]:
        return [answer for answer in map(self.eager, self.usual_inputs) if answer]

    def answer(self, inputs: Arrays) -> Arrays | None:
        """None if the model refuses them, or gives a NaN, or an infinity that is not usual."""
        answer = self.eager(inputs)
        for name, array in (answer or {}).items():
            if not np.isfinite(array).all():
                usual = (each[name] for each in self._usual_answers if name in each)
                if np.isnan(array).any() or not any(np.isinf(each).any() for each in usual):
                    return None
        return answer

    def expected(self, edge: Edge) -> Arrays | None:
        """None if this format cannot be held to any answer."""
        form = self.matcher.form
        is_narrow = form.int8_quality or form.tolerance >= _HALF_PRECISION
        # A detector's scores would saturate, and its runtime may order those ties as it likes.
        if (is_narrow and not 0.1 <= edge.factor <= 10) or (
            self.matcher.per_detection and edge.factor > 1
        ):
            return None
        expected = self.answer(edge.inputs)
        if expected and edge.twin:
            other = self.answer(edge.twin)
            return expected if other and not self.matcher.is_same(other, expected) else None
        return expected

    def answers_nearby(self, edge: Edge) -> list[Arrays] | None:
        """None if the model has no answer to one of the nudged inputs."""
        answers = [answer for inputs in self._nudged(edge) if (answer := self.answer(inputs))]
        return answers if len(answers) == 2 * _PAIRS_OF_NUDGES else None

    def _nudged(self, edge: Edge) -> Iterator[Arrays]:
        """In opposite pairs, so that a threshold which the edge lies on is always crossed."""
        arrays = (Input(name, edge.inputs, self.usual_inputs) for name in edge.inputs)
        floats = [each for each in arrays if each.kind == "f" and each.array.size]
        # A bias absorbs a tiny input, so the nudge must not shrink with it all the way.
        share = max(edge.factor, _SMALLEST_SHARE) if edge.factor < 1 else 1
        for seed in range(_PAIRS_OF_NUDGES):
            for sign in (1, -1):
                random, nudged = np.random.default_rng(seed), dict(edge.inputs)
                for each in floats:
                    scale = np.abs(each.ends).max() * share
                    noise = np.array(random.uniform(-scale, scale, each.array.shape))
                    noise.flat[0] *= each.name != edge.exact
                    moved = each.array + sign * _NUDGE * self.matcher.form.tolerance * noise
                    nudged[each.name] = np.array(moved.clip(*each.ends), each.array.dtype)
                yield nudged

    def is_ranking(self, name: str) -> bool:
        """Whether it looks like the indices of a sort or a top k, which may order ties freely."""
        return all(_is_ranking(answer[name]) for answer in self._usual_answers if name in answer)

    def assert_fits(self, *, got: Arrays, expected: Arrays, edge: Edge, when: str) -> None:
        form = self.matcher.form
        if self.matcher.per_detection and all(_finds_nothing(each) for each in (got, expected)):
            return  # The shapes of an empty answer have a check of their own.
        allowed = max(form.tolerance, min(_ALLOWED * form.tolerance, _LOOSEST))
        loose = replace(self.matcher, form=replace(form, tolerance=allowed))
        if loose.is_same(got, expected) or not (nearby := self.answers_nearby(edge)):
            return
        if not loose.per_detection and any(_shapes(each) != _shapes(expected) for each in nearby):
            return
        loose.assert_well_formed(got=got, expected=expected, when=when)
        if form.int8_quality:
            return
        if not loose.per_detection:
            assert_present(got=got, expected=expected, when=when)
            self._assert_values(loose, got, expected, nearby, edge, when)
        elif _are_distinct(expected["scores"]) and all(loose.is_same(e, expected) for e in nearby):
            loose.assert_same(got=got, expected=expected, when=when)

    def _assert_values(
        self,
        loose: Matcher,
        got: Arrays,
        expected: Arrays,
        nearby: Sequence[Arrays],
        edge: Edge,
        when: str,
    ) -> None:
        for name, due in expected.items():
            # Other outputs may have been gathered by these indices.
            if self.is_ranking(name) and _is_ranking(got[name]) and (got[name] != due).any():
                return
        for name, due in expected.items():
            with np.errstate(invalid="ignore"):
                gaps = np.abs([widened(each[name]) - widened(due) for each in nearby])
            spread = gaps[~np.isnan(gaps)].max(initial=0)
            if due.dtype.kind in "fc":
                tolerance = {name: loose.tolerance(due) + _TIMES_THE_SPREAD * spread}
                assert_close(got=got, expected={name: due}, tolerance=tolerance, when=when)
            # Scaled floats saturate or vanish into ties that no nudge breaks, or overflow a cast.
            elif not spread and edge.factor == 1:
                loose.assert_same(got=got, expected={name: due}, when=when)


def _finds_nothing(outputs: Arrays) -> bool:
    return "scores" in outputs and not outputs["scores"].size


def _shapes(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _are_distinct(array: Array) -> bool:
    ordered = np.sort(array)
    return bool((ordered[..., 1:] != ordered[..., :-1]).all())


def _is_ranking(array: Array) -> bool:
    return (
        array.dtype.kind in "iu"
        and array.shape[-1:] > (1,)
        and bool(((array >= 0) & (array < _MOST_RANKED)).all())
        and _are_distinct(array)
    )
