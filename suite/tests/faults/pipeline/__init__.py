"""Bugs in subclasses of the toy pipelines."""

from faults import plant
from mlconform.contracts.pipeline import PipelineAdapter
from toys.pipeline import STALL, Threaded, with_parts


def fault(requirement, *cases, base=Threaded, stalls=False, hangs=False):
    """Plant a Toy, a Loader, a Credit or a whole adapter. One that stalls ends in its timeout."""

    def register(buggy):
        adapter = buggy if issubclass(buggy, PipelineAdapter) else with_parts(buggy, base=base)
        raises = STALL if stalls else None
        plant(requirement, cases, buggy.__name__, {None: adapter}, raises, hangs=hangs)
        return buggy

    return register
