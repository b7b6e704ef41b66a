"""From the findings of single cases to outcomes, verdicts and the exit status."""

import platform
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlconform import __version__
from mlconform.core.adapter import Device
from mlconform.core.known_failures import KnownFailure
from mlconform.core.outcome import CaseKey, Finding, Outcome, worst
from mlconform.core.plan import Plan, PlannedCase, Profile
from mlconform.core.spec import Level, Requirement, find_requirement, specs
from mlconform.report.model import (
    CaseResult,
    Conformance,
    DeviceNotRun,
    Environment,
    ExitStatus,
    Problem,
    Report,
    Result,
    Verdict,
    need_names,
)


@dataclass(frozen=True)
class _Case:
    planned: PlannedCase
    requirement: Requirement
    finding: Finding

    @property
    def outcome(self) -> Outcome:
        return self.finding.outcome

    @property
    def is_must(self) -> bool:
        return self.requirement.level is Level.MUST


def judge(
    target: str,
    plan: Plan,
    findings: Mapping[CaseKey, Finding],
    *,
    known_failures: Sequence[KnownFailure],
    strict: bool,
    rerun: Callable[[CaseKey], str],
) -> Report:
    groups = _by_requirement_and_device(plan, findings)
    cases = [case for group in groups.values() for case in group]
    packages: dict[str, str | None] = {}
    for profile in plan.profiles.values():
        packages |= profile.packages
    return Report(
        target=target,
        environment=Environment(
            platform.python_version(), platform.platform(), packages | {"mlconform": __version__}
        ),
        results=tuple(
            _result(group, rerun(group[0].planned.key)) for _, group in sorted(groups.items())
        ),
        verdicts=tuple(
            _verdict(component, device, profile, cases)
            for component, profile in plan.profiles.items()
            for device in profile.devices
        ),
        devices_not_run=tuple(
            DeviceNotRun(component, device, reason)
            for component, profile in plan.profiles.items()
            for device, reason in profile.unused_devices.items()
        ),
        strict=strict,
        problems=(
            *_problems(cases, strict),
            *(p for group in groups.values() for p in _stale(group, plan, known_failures)),
        ),
    )


def mended_known_failures(
    plan: Plan, findings: Mapping[CaseKey, Finding], entries: Sequence[KnownFailure], device: Device
) -> Iterator[Problem]:
    for (_, on), group in _by_requirement_and_device(plan, findings).items():
        if on == device:
            yield from _stale(group, plan, entries)


def _by_requirement_and_device(
    plan: Plan, findings: Mapping[CaseKey, Finding]
) -> dict[tuple[str, Device], list[_Case]]:
    groups: dict[tuple[str, Device], list[_Case]] = defaultdict(list)
    for key, planned in plan.cases.items():
        for part, finding in planned.split(findings.get(key) or _unreported(planned)):
            case = _Case(part, find_requirement(key.requirement), finding)
            groups[key.requirement, key.device].append(case)
    return groups


def _unreported(planned: PlannedCase) -> Finding:
    if planned.settled:
        return planned.settled
    return Finding(Outcome.NOT_RUN, "The run ended early." if planned.selected else "Filtered out.")


def _result(group: Sequence[_Case], rerun: str) -> Result:
    cases = tuple(CaseResult.of(case.planned, case.finding) for case in group)
    outcome = worst(case.finding for case in group).outcome
    # What is new comes first: a known case must not hide it.
    lead = min((c for c in cases if c.outcome is outcome), key=lambda c: bool(c.known_reason))
    names_case = need_names(cases) and not outcome.skipped and lead.message
    requirement = group[0].requirement
    return Result(
        requirement=requirement.id,
        component=requirement.component,
        level=requirement.level,
        device=group[0].planned.key.device,
        outcome=outcome,
        known=outcome.broke and all(case.known_reason for case in cases if case.outcome.broke),
        message=f"[{lead.name}] {lead.message}" if names_case else lead.message,
        rerun=rerun,
        cases=cases,
    )


def _verdict(component: str, device: Device, profile: Profile, cases: Sequence[_Case]) -> Verdict:
    counted = [
        case
        for case in cases
        if case.requirement.component == component
        and (case.planned.key.device == device or not case.planned.per_device)
    ]
    musts = {case.outcome for case in counted if case.is_must}
    if any(outcome.broke for outcome in musts):
        conformance = Conformance.NOT_CONFORMANT
    elif musts & {Outcome.NOT_RUN, Outcome.ERROR}:
        conformance = Conformance.INCOMPLETE
    else:
        conformance = Conformance.CONFORMANT
    spec = specs()[component]
    applied = {case.requirement.id for case in counted if case.outcome is not Outcome.UNSUPPORTED}
    return Verdict(
        component,
        device,
        conformance,
        spec.version,
        profile.capabilities,
        not_applicable=len(spec.requirements) - len(applied),
        packages=tuple(profile.packages),
    )


def _problems(cases: Sequence[_Case], strict: bool) -> Iterator[Problem]:
    errors = [case for case in cases if case.outcome is Outcome.ERROR]
    missed = [
        case
        for case in cases
        if case.is_must and case.planned.selected and case.outcome is Outcome.NOT_RUN
    ]
    broken = [
        case
        for case in cases
        if case.outcome.broke and not case.planned.known and (case.is_must or strict)
    ]
    for status, label, culprits in (
        (ExitStatus.NO_ANSWER, "Ended in an error", errors),
        (ExitStatus.NO_ANSWER, "Selected but not run", missed),
        (ExitStatus.BROKEN, "Broken", broken),
    ):
        if culprits:
            names = ", ".join(sorted({case.requirement.id for case in culprits}))
            yield Problem(status, f"{label}: {names}.")
    if all(case.outcome.skipped for case in cases):
        reasons = [case.finding.message for case in cases if case.planned.selected]
        reason = reasons[0] if reasons else "Nothing that can run here is selected."
        yield Problem(ExitStatus.NO_ANSWER, f"No check executed. {reason}")


def _stale(
    group: Sequence[_Case], plan: Plan, known_failures: Sequence[KnownFailure]
) -> Iterator[Problem]:
    profile = plan.profiles[group[0].requirement.component]
    for entry in known_failures:
        covered = [case for case in group if entry.covers(case.planned.key, profile)]
        if not any(case.planned.selected for case in covered):
            continue
        outcome = worst(case.finding for case in covered).outcome
        if outcome in (Outcome.PASSED, Outcome.UNSUPPORTED):
            name = f"{entry.requirement} [{entry.case}]" if entry.case else entry.requirement
            now = "passes" if outcome is Outcome.PASSED else "is unsupported"
            doubt = f", or the case has no part {entry.part!r}" if entry.part else ""
            yield Problem(
                ExitStatus.BROKEN,
                f"The known failure {name} now {now} on {covered[0].planned.key.device}{doubt}. "
                "Take it out of the known-failures file.",
            )
