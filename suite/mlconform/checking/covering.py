"""Choose a few sets of features in which every pair, or every triple, of features meets."""

import itertools
import random
from collections.abc import Collection, Iterable, Iterator, Sequence

Features = frozenset[str]
_Setting = tuple[int, str | None]
"""A group of alternatives by its position, and the one that is on."""


class Covering:
    """Greedy, and told of each result, so that a set that fails hides no other combination.

    Being off counts as a setting too: a fault may need one feature without another.
    """

    def __init__(self, groups: Sequence[Sequence[str]], conflicts: Iterable[Iterable[str]]) -> None:
        self._settings: list[list[_Setting]] = [
            [(position, name) for name in (*group, None)] for position, group in enumerate(groups)
        ]
        self._conflicts = [frozenset(names) for names in conflicts]
        self._covered: list[Features] = []
        self._random = random.Random(0)

    def cover(self, features: Features) -> None:
        self._covered.append(features)

    def exclude(self, features: Features) -> None:
        self._conflicts.append(features)

    def sets(self, strength: int) -> Iterator[Features]:
        """Call `cover` with each set, or `exclude` with some of its features, before the next."""
        strength = min(strength, len(self._settings))
        missing = {
            combination: None
            for groups in itertools.combinations(self._settings, strength)
            for combination in itertools.product(*groups)
        }
        while True:
            for features in self._covered:
                for combination in itertools.combinations(self._as_settings(features), strength):
                    missing.pop(combination, None)
            missing = {each: None for each in missing if self._allows(each)}
            if not missing:
                return
            yield self._covering_most(missing, strength)

    def _as_settings(self, features: Features) -> list[_Setting]:
        return [next((s for s in group if s[1] in features), group[-1]) for group in self._settings]

    def _allows(self, settings: Iterable[_Setting]) -> bool:
        features = _features(settings)
        return not any(conflict <= features for conflict in self._conflicts)

    def _covering_most(self, missing: Collection[tuple[_Setting, ...]], strength: int) -> Features:
        chosen = list(next(iter(missing)))

        def gain(setting: _Setting) -> int:
            others = itertools.combinations(chosen, strength - 1)
            return sum(tuple(sorted((*each, setting))) in missing for each in others)

        rest = [group for group in self._settings if not set(group) & set(chosen)]
        for group in self._random.sample(rest, len(rest)):
            # On a tie a feature is on, since a fuller set also holds more of the next strength.
            options = [*self._random.sample(group[:-1], len(group) - 1), group[-1]]
            chosen.append(max((s for s in options if self._allows([*chosen, s])), key=gain))
        return _features(chosen)


def _features(settings: Iterable[_Setting]) -> Features:
    return frozenset(name for _, name in settings if name)
