"""Errors that are the user's to fix. Each message names the cause."""


class ExportError(Exception):
    """The command line shows these without a traceback."""


class UnsupportedFormat(ExportError):
    """The installed packages cannot write or load it."""


class ArtifactError(ExportError):
    """A predictor's folder is incomplete, damaged or of a later format."""
