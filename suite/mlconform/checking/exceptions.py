"""The ways in which a check ends without passing."""

import sys
import traceback
from collections.abc import Collection, Mapping
from typing import ClassVar

from mlconform.core.errors import ProtocolError, UsageError
from mlconform.core.outcome import Finding, Outcome, Trajectory, worst


class CheckEnded(Exception):
    outcome: ClassVar[Outcome]
    trajectory: Trajectory | None = None


class Violation(CheckEnded):
    """The code under test gave a wrong result."""

    outcome = Outcome.FAILED


class Raised(CheckEnded):
    """The code under test raised. A check that allows a refusal catches this."""

    outcome = Outcome.FAILED


class ExitedWithError(Raised):
    """The code under test exited with an error status. That is a way to refuse, too."""

    outcome = Outcome.CRASHED


class ExitedCleanly(CheckEnded):
    """The code under test exited as if all was well."""

    outcome = Outcome.CRASHED


class Hung(CheckEnded):
    """Processes that a check has started made no more progress."""

    outcome = Outcome.HUNG


class PackageAbsent(CheckEnded):
    outcome = Outcome.NOT_RUN


class NotOnTheDevice(CheckEnded):
    """It ran elsewhere, or cannot be tried there. So it says nothing of that device."""

    outcome = Outcome.NOT_RUN


class NotApplicable(CheckEnded):
    """What the adapter declares leaves this case with nothing to check."""

    outcome = Outcome.UNSUPPORTED


class Vacuous(CheckEnded):
    """The check's own input could not have shown the fault that it looks for."""

    outcome = Outcome.ERROR


class Unanswered(CheckEnded):
    """The target does not work well enough to be judged."""

    outcome = Outcome.ERROR


class PartsFailed(Exception):
    """What came of each part of the target that did not pass, by its name.

    The other parts passed. So does the case, if these are all `unsupported`.
    """

    def __init__(self, findings: Mapping[str, Finding]) -> None:
        whole = worst([*findings.values(), Finding(Outcome.PASSED)])
        self.finding = whole._replace(parts=tuple(findings.items()))


def require(condition: object, expectation: str) -> None:
    """State what must be true of a check's input for its comparison to mean anything."""
    if not condition:
        raise Vacuous(f"The check cannot tell right from wrong unless {expectation}.")


def require_placement(found: Collection[str], device: str) -> None:
    """No check may pass for an accelerator on the strength of a run on the CPU."""
    if device != "cpu" and set(found) != {device}:
        raise NotOnTheDevice(f"It computed on {sorted(found)}, and not on the {device}.")


def classify(error: BaseException) -> Finding:
    """Only a `CheckEnded` can blame the code under test: any other exception is the suite's."""
    if isinstance(error, PartsFailed):
        return error.finding
    if isinstance(error, CheckEnded):
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        return Finding(error.outcome, message, trajectory=error.trajectory)
    if isinstance(error, ProtocolError):
        return Finding(Outcome.ERROR, f"The adapter breaks the protocol. {error}")
    if isinstance(error, UsageError):
        return Finding(Outcome.ERROR, str(error))
    # An adapter may call pytest.skip(), and another plugin may stop a check with pytest.fail().
    if pytest := sys.modules.get("pytest"):
        if isinstance(error, pytest.skip.Exception):
            return Finding(Outcome.NOT_RUN, f"Skipped: {error}")
        if isinstance(error, pytest.fail.Exception):
            return Finding(
                Outcome.ERROR,
                f"The check was stopped: {error}\n"
                "If that is another plugin's time limit, raise it, or rely on --mlconform-timeout.",
            )
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Finding(Outcome.ERROR, f"The suite broke. Please report this:\n{trace}")
