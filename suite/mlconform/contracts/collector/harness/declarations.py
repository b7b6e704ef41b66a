"""What the adapter declares, checked so that no declaration can excuse a fault."""

from mlconform.checking import ProtocolError, require_conventions, require_prerequisites
from mlconform.contracts.collector.protocol import CollectorAdapter, Conventions

_LONGEST_GRACE = 10

# The checks of each capability see its effect through these others.
_PREREQUISITES = {
    "cancel": ("deadline",),
    "epoch": ("corpus",),
    "resume": ("stats",),
    "sampler": ("corpus",),
    "timed_quorum": ("quorum", "deadline"),
}


def check_declarations(adapter: CollectorAdapter) -> None:
    require_prerequisites(adapter.capabilities, _PREREQUISITES)
    require_conventions(adapter.conventions, Conventions, {"inline_when_alone": (False, True)})
    grace = adapter.conventions.grace
    if not isinstance(grace, int | float) or not 0 <= grace <= _LONGEST_GRACE:
        raise ProtocolError(
            f"`conventions.grace` is {grace!r}. Give up to {_LONGEST_GRACE} seconds."
        )
