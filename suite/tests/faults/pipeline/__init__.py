"""Bugs in subclasses of the toy pipeline, and in wrappers of the reference."""

from faults import plant
from mlconform.contracts.pipeline import PipelineAdapter
from toys.pipeline import STALL, with_parts


def fault(requirement, *cases, stalls=False):
    """Plant a Toy, a Loader, a Credit or a whole adapter. One that stalls ends in its timeout."""

    def register(buggy):
        adapter = buggy if issubclass(buggy, PipelineAdapter) else with_parts(buggy)
        plant(requirement, cases, buggy.__name__, {None: adapter}, STALL if stalls else None)
        return buggy

    return register
