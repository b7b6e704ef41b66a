"""Bugs in subclasses of the toy collector."""

from faults import plant
from toys.collector import Toy, adapter


def fault(requirement, *cases, raises=None, hangs=False):
    def register(buggy):
        if issubclass(buggy, Toy):  # and not yet an adapter, by another decorator
            buggy = adapter(buggy)
        plant(requirement, cases, buggy.__name__, {None: buggy}, raises, hangs=hangs)
        return buggy

    return register
