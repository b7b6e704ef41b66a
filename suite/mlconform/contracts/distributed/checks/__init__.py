"""The checks, and the one job that must work before any of them can mean something."""

import contextlib
from typing import get_args

from mlconform.checking import (
    NotOnTheDevice,
    ProtocolError,
    require_conventions,
    require_prerequisites,
)
from mlconform.contracts.distributed.harness.distributed import Distributed
from mlconform.contracts.distributed.job import LAYOUTS
from mlconform.contracts.distributed.protocol import Conventions, Remainder, ShortWindow

_PREREQUISITES = {
    "deferred_sync": ("accumulate",),
    **dict.fromkeys(("resume_data", "async_save", "save_on_signal"), ("checkpoint",)),
}
_CHOICES = {
    "short_window": get_args(ShortWindow),
    "remainder": get_args(Remainder),
    "average_copies_first": (False, True),
}


def smoke(distributed: Distributed) -> None:
    adapter = distributed.adapter
    require_prerequisites(adapter.capabilities, _PREREQUISITES)
    require_conventions(adapter.conventions, Conventions, _CHOICES)
    if not set(LAYOUTS) & set(adapter.capabilities):
        raise ProtocolError(f"Its capabilities name no layout. Choose from {', '.join(LAYOUTS)}.")
    if not distributed.layouts:
        raise ProtocolError("All of its layouts are in `gpu_only`. Run it with --device gpu.")
    with contextlib.suppress(NotOnTheDevice):  # Each case will say so.
        if not distributed.train(distributed.job(distributed.layouts[0], batches=1)).updates:
            raise ProtocolError("train() never called observer.updated(). Call it on every rank.")
