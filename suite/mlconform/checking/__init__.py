"""What a contract is written with. The manual's page "Writing a contract" has an example."""

from mlconform.checking.adapter_calls import (
    arrange,
    call,
    note_progress,
    refuses,
    restart_clock,
    retire_process,
    while_importing,
)
from mlconform.checking.compare import (
    Array,
    Arrays,
    Index,
    assert_close,
    assert_identical,
    assert_present,
    holds,
    is_close,
    label,
    received,
    widened,
)
from mlconform.checking.context import CheckContext
from mlconform.checking.examples import ForAll, Guard
from mlconform.checking.exceptions import (
    CheckEnded,
    NotApplicable,
    NotOnTheDevice,
    PackageAbsent,
    PartsFailed,
    Raised,
    Unanswered,
    Vacuous,
    Violation,
    classify,
    require,
    require_placement,
)
from mlconform.checking.harness import Harness
from mlconform.checking.interruptions import (
    Interrupted,
    Stalled,
    can_interrupt,
    giving_up_after,
    interrupting,
)
from mlconform.checking.processes import Command, Processes, Subprocess
from mlconform.checking.ranks import Rank, Ranks
from mlconform.checking.scenarios import Scenario
from mlconform.checking.slow_threads import slow_threads
from mlconform.core.adapter import (
    DEVICES,
    Adapter,
    Device,
    Part,
    device_names,
    needed_for,
    require_conventions,
    require_methods,
    require_prerequisites,
)
from mlconform.core.checks import case, each, requirement
from mlconform.core.errors import ProtocolError
from mlconform.core.outcome import Trajectory
from mlconform.core.waiting import in_thread, wait_until, watching

__all__ = [
    "DEVICES",
    "Adapter",
    "Array",
    "Arrays",
    "CheckContext",
    "CheckEnded",
    "Command",
    "Device",
    "ForAll",
    "Guard",
    "Harness",
    "Index",
    "Interrupted",
    "NotApplicable",
    "NotOnTheDevice",
    "PackageAbsent",
    "Part",
    "PartsFailed",
    "Processes",
    "ProtocolError",
    "Raised",
    "Rank",
    "Ranks",
    "Scenario",
    "Stalled",
    "Subprocess",
    "Trajectory",
    "Unanswered",
    "Vacuous",
    "Violation",
    "arrange",
    "assert_close",
    "assert_identical",
    "assert_present",
    "call",
    "can_interrupt",
    "case",
    "classify",
    "device_names",
    "each",
    "giving_up_after",
    "holds",
    "in_thread",
    "interrupting",
    "is_close",
    "label",
    "needed_for",
    "note_progress",
    "received",
    "refuses",
    "require",
    "require_conventions",
    "require_methods",
    "require_placement",
    "require_prerequisites",
    "requirement",
    "restart_clock",
    "retire_process",
    "slow_threads",
    "wait_until",
    "watching",
    "while_importing",
    "widened",
]
