"""Bugs in subclasses of sound toys, whose exports cost next to nothing."""

from faults import plant
from toys import attention_runtime, blob_runtime
from toys.attention_exporter import AttentionExporter
from toys.blob_exporter import BlobExporter


def exporter_of(artifact, base=BlobExporter, **declarations):
    """A sound exporter whose files this class loads."""
    is_detector = issubclass(artifact, blob_runtime.Artifact)

    def load(name, path, device):
        return artifact(path, device) if is_detector else artifact(path)

    bases = (base if is_detector else AttentionExporter,)
    return type(artifact.__name__, bases, {"load": staticmethod(load), **declarations})


def fault(requirement, *cases, raises=None, base=BlobExporter):
    """Plant an exporter, or an artifact for a sound one to load."""

    def register(buggy):
        is_artifact = issubclass(buggy, (attention_runtime.Artifact, blob_runtime.Artifact))
        adapter = exporter_of(buggy, base) if is_artifact else buggy
        plant(requirement, cases, buggy.__name__, {"": adapter}, raises)
        return buggy

    return register
