"""Bugs in subclasses of a sound toy, whose exports cost next to nothing."""

from faults import plant
from toys.blob_exporter import BlobExporter
from toys.blob_runtime import Artifact


def fault(requirement, *cases, raises=None, base=BlobExporter):
    """Plant an exporter, or an artifact for a sound one to load."""

    def register(buggy):
        adapter = buggy
        if issubclass(buggy, Artifact):
            load = staticmethod(lambda name, path, device: buggy(path, device))
            adapter = type(buggy.__name__, (base,), {"load": load})
        plant(requirement, cases, buggy.__name__, {"": adapter}, raises)
        return buggy

    return register
