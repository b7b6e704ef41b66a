"""What a pipeline raises."""

import difflib
from collections.abc import Collection


class PipelineError(RuntimeError):
    """A `RuntimeError`, as in MindSpore. An exception of user code is its `__cause__`."""


class GateTimeoutError(PipelineError):
    """The consumer waited for a batch that only an update can release."""


class BadRow(Exception):
    """The pipeline's own objection to a row. The operator adds where it happened."""


def no_such(kind: str, name: object, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"There is no {kind} {name!r}.{hint} The {kind}s are {list(choices)}."
