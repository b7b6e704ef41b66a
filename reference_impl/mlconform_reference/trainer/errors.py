"""Errors that are the user's to fix. Each message names the cause."""


class TrainerError(Exception):
    """The command line shows these without a traceback."""


class ConfigError(TrainerError):
    pass


class DataError(TrainerError):
    pass


class CheckpointError(TrainerError):
    pass


class NonFiniteError(TrainerError):
    """The loss, a score or a weight is NaN or infinite."""
