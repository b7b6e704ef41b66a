"""Decide, for every case of every contract in play, whether it runs."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

from mlconform.core.adapter import Device
from mlconform.core.checks import checks_of
from mlconform.core.errors import UsageError
from mlconform.core.outcome import PART_OF, CaseKey, Finding, Outcome
from mlconform.core.plan import Plan, PlannedCase, Profile
from mlconform.core.settings import Settings
from mlconform.core.spec import specs

SmokeCall = tuple[str, Device]
"""A component and a device."""


def make_plan(
    settings: Settings, profiles: Mapping[str, Profile], is_selected: Callable[[CaseKey], bool]
) -> Plan:
    _require_what_was_asked_for(settings, profiles)
    cases = {
        case.key: case
        for component, profile in profiles.items()
        for case in sorted(_cases(settings, component, profile, is_selected), key=lambda c: c.key)
    }
    return Plan(profiles, cases)


def smoke_calls(plan: Plan) -> dict[SmokeCall, list[PlannedCase]]:
    """Each simplest call that has to work, with the cases that depend on it."""
    calls = defaultdict(list)
    for case in plan.to_run:
        device = case.key.device if case.per_device else plan.profiles[case.component].devices[0]
        calls[case.component, device].append(case)
    return calls


def after_smoke_calls(plan: Plan, findings: Mapping[SmokeCall, Finding]) -> Plan:
    cases = dict(plan.cases)
    for call, dependent in smoke_calls(plan).items():
        if findings[call].outcome is not Outcome.PASSED:
            cases |= _after_failed_smoke_call(dependent, findings[call])
    return Plan(plan.profiles, cases)


def _require_what_was_asked_for(settings: Settings, profiles: Mapping[str, Profile]) -> None:
    name = f"The target {settings.target!r}"
    for component in settings.components:
        if component not in profiles:
            raise UsageError(f"{name} has no {component} adapter. See `mlconform list`.")
    for component, profile in profiles.items():
        for device in settings.devices:
            if reason := profile.unused_devices.get(device):
                raise UsageError(
                    f"{name} cannot run {component} on the {device} that was asked for: {reason}. "
                    "Run where it can, or leave that device out."
                )
    for device in settings.devices:
        if profiles and not any(device in profile.devices for profile in profiles.values()):
            raise UsageError(
                f"{name} has no check for the {device} that was asked for: "
                f"{' and '.join(profiles)} runs on the cpu alone. Leave that device out."
            )
    for capability in settings.required_capabilities:
        holders = [p for c, p in profiles.items() if capability in specs()[c].capabilities]
        if not holders or any(capability not in profile.capabilities for profile in holders):
            raise UsageError(
                f"{name} does not declare the required capability {capability!r}. "
                "Declare it in the adapter, or do not require it."
            )


def _cases(
    settings: Settings, component: str, profile: Profile, is_selected: Callable[[CaseKey], bool]
) -> Iterator[PlannedCase]:
    if not profile.devices:
        return
    for check in checks_of(component):
        needs = {case.name: case.needs for case in check.cases}
        for key in check.keys(profile.devices):
            settled = _unsupported(check.requirement.needs, profile)
            settled = settled or _unsupported(needs[key.case], profile)
            excuses = (k.excuse for k in settings.known_failures if k.covers(key, profile))
            parts = {
                k.part: k.excuse
                for k in settings.known_failures
                if k.part and k.covers(key._replace(case=key.case + PART_OF + k.part), profile)
            }
            yield PlannedCase(
                key, check.per_device, is_selected(key), settled, next(excuses, None), parts
            )


def _unsupported(needs: Collection[str], profile: Profile) -> Finding | None:
    if missing := [repr(name) for name in needs if name not in profile.capabilities]:
        return Finding(Outcome.UNSUPPORTED, f"The target does not declare {' or '.join(missing)}.")
    return None


def _after_failed_smoke_call(
    cases: list[PlannedCase], smoke: Finding
) -> dict[CaseKey, PlannedCase]:
    """One error, not the same failure in every requirement."""
    error = Finding(
        Outcome.ERROR,
        "The contract's first, simplest call failed, so no check ran. "
        f"Fix this and run again.\n{smoke.message}",
    )
    not_run = Finding(Outcome.NOT_RUN, "The contract's first call failed.")
    return {
        case.key: dataclasses.replace(case, settled=not_run if position else error)
        for position, case in enumerate(cases)
    }
