"""How a case that did not pass shows in pytest."""

from typing import NamedTuple

from mlconform.core.outcome import Finding, Outcome
from mlconform.core.plan import PlannedCase
from mlconform.core.spec import Level, find_requirement
from mlconform.report.model import CaseResult
from mlconform.report.terminal import describe_failure, printable


class Failure(NamedTuple):
    text: str
    excuse: str | None
    """Why it does not fail the run, if it does not."""


def explain_failure(planned: PlannedCase, finding: Finding, rerun: str, *, strict: bool) -> Failure:
    requirement = find_requirement(planned.key.requirement)
    cases = [
        CaseResult.of(part, each)
        for part, each in planned.split(finding)
        if each.outcome is not Outcome.PASSED and not each.outcome.skipped
    ]
    lines = describe_failure(requirement.id, cases, rerun, name_cases=bool(finding.parts))
    excuse = None
    if finding.outcome.broke and all(case.excuse for case in cases):
        excuse = printable(str(cases[0].excuse))
    elif finding.outcome.broke and requirement.level is Level.SHOULD and not strict:
        excuse = "a SHOULD, and the run is not strict"
    return Failure("\n".join(lines), excuse)
