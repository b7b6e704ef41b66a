"""Bugs in subclasses of the toy framework."""

from faults import plant


def fault(requirement, *cases, raises=None, hangs=False):
    def register(buggy):
        plant(requirement, cases, buggy.__name__, {None: buggy}, raises, hangs=hangs)
        return buggy

    return register
