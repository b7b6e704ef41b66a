"""Which modules a round gets."""

import itertools
from collections.abc import Callable, Sequence
from random import Random

from mlconform_reference.collector.corpus import Module
from mlconform_reference.collector.errors import CorpusExhausted

Sampler = Callable[[Sequence[Module], int, Random], Sequence[Module]]
"""From the modules by rising size, and the round size, to distinct modules in starting order."""


def stratified(modules: Sequence[Module], count: int, random: Random) -> list[Module]:
    """One module from each of `count` slices by size, so that rounds take about equally long."""
    edges = (len(modules) * part // count for part in range(count + 1))
    sample = [modules[random.randrange(*bounds)] for bounds in itertools.pairwise(edges)]
    # An early exit drops those that start last, which must not always be the same sizes.
    random.shuffle(sample)
    return sample


class WithoutReplacement:
    """Shuffled passes over the corpus. What is left after the last full round is passed over."""

    def __init__(self) -> None:
        self._left: list[Module] | None = None

    def __call__(self, modules: Sequence[Module], count: int, random: Random) -> list[Module]:
        if self._left is None:
            self._left = random.sample(modules, len(modules))
        if len(self._left) < count:
            self._left = None
            raise CorpusExhausted(f"This pass over {len(modules)} modules has no round left.")
        return [self._left.pop() for _ in range(count)]
