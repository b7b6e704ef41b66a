"""Bugs in subclasses of the toy trainer, and of the reference's adapter for the video task."""

from faults import plant


def fault(requirement, *cases, raises=None):
    def register(buggy):
        plant(requirement, cases, buggy.__name__, {None: buggy}, raises)
        return buggy

    return register
