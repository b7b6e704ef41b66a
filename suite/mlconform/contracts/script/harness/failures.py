"""The one shape of this contract's failures."""

from mlconform.checking import Violation
from mlconform.contracts.script.harness.traces import Trace


def failure(line: str, step: int, trace: Trace, what: str, change: str) -> Violation:
    rank = f" of rank {trace.rank}" if trace.ranks > 1 else ""
    return Violation(
        f"{line or 'In the script'}, at update {step}{rank}: {what}\n{change}".rstrip()
    )
