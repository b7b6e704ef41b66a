"""Bugs in subclasses of the toy script."""

from faults import plant
from toys.preloaded import audited


def fault(requirement, *cases):
    def register(buggy):
        plant(requirement, cases, buggy.__name__, {None: audited(buggy)})
        return buggy

    return register
