"""What a collector raises."""

import signal


class CollectorError(RuntimeError):
    """Its message names the cause, and needs no traceback."""


class CorpusExhausted(CollectorError):
    """The pass has no full round left. The next round begins a new pass."""


def describe_exit(status: int) -> str:
    """Complete a sentence about a process, from a `returncode`."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
