"""The run behind `parametrize_with_checks`. It starts with its first test."""

import atexit
import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import pytest

from mlconform.core.adapter import Adapter, Device
from mlconform.core.checks import checks_of
from mlconform.core.errors import ProtocolError, UsageError
from mlconform.core.outcome import PART_OF, CaseKey, Outcome
from mlconform.core.plan import Plan, PlannedCase
from mlconform.core.settings import settings_from
from mlconform.core.spec import Level, find_requirement, specs
from mlconform.core.targets import check_target_name, shipped_targets
from mlconform.execution.loading import AdapterSource, listed_adapters
from mlconform.execution.run import Run
from mlconform.plugin.failure_text import explain_failure
from mlconform.report.judge import mended_known_failures
from mlconform.report.terminal import printable

_USUAL_DEVICES: tuple[Device, ...] = ("cpu", "gpu")


class EmbeddedRun:
    def __init__(self, target: object, options: Mapping[str, Any]) -> None:
        self._adapters = [] if isinstance(target, str) else _listed(target)
        name = ", ".join(_class_of(each).__name__ for each in self._adapters) or str(target)
        self._settings = settings_from({**options, "target": name})
        self._source = AdapterSource(name, self._settings.components or tuple(specs()))
        self._started: tuple[Run, Plan] | UsageError | None = None
        declared = self._declared_devices()
        for component in set(self._settings.components) - declared.keys():
            raise UsageError(f"The target {name!r} has no {component} adapter.")
        self.keys = [
            key
            for component in sorted(declared)
            for check in checks_of(component)
            for key in check.keys(
                self._settings.devices or [d for d in _USUAL_DEVICES if d in declared[component]]
            )
            if self._settings.selects(key)
        ]
        if not self.keys:
            raise UsageError(f"No check of {name!r} runs on a CPU or GPU. Name its `devices`.")
        self._left = set(self.keys)

    def _declared_devices(self) -> Mapping[str, Sequence[Device]]:
        if self._adapters:
            return {adapter.component: adapter.devices for adapter in self._adapters}
        check_target_name(name := self._source.target)
        if name in shipped_targets():
            return dict.fromkeys(shipped_targets()[name], _USUAL_DEVICES)
        return {component: adapter.devices for component, adapter in self._source.load().items()}

    def check(self, key: CaseKey) -> None:
        __tracebackhide__ = True
        try:
            self._conclude(*self._start(), key)
        finally:
            self._left.discard(key)
            if not self._left:
                self._close()

    def _start(self) -> tuple[Run, Plan]:
        __tracebackhide__ = True
        if self._started is None:
            try:
                self._started = self._new_run()
            except UsageError as error:
                self._started = error
        if isinstance(self._started, UsageError):
            pytest.fail(printable(str(self._started)), pytrace=False)
        return self._started

    def _new_run(self) -> tuple[Run, Plan]:
        run = Run(self._settings, self._with_adapters() if self._adapters else self._source)
        try:
            plan = run.plan(self._settings.selects)
        except BaseException:
            run.close()
            raise
        atexit.register(self._close)
        return run, plan

    def _with_adapters(self) -> AdapterSource:
        try:
            pickled = cloudpickle.dumps(self._adapters)
        except Exception as error:
            raise UsageError(
                f"The adapter cannot be sent to another process: {error}. Pass its class instead."
            ) from None
        modules = [sys.modules.get(_class_of(adapter).__module__) for adapter in self._adapters]
        # With --import-mode=importlib, pytest imports a test module that is on no search path.
        roots = [
            str(Path(module.__file__).parents[module.__name__.count(".")])
            for module in modules
            if module and module.__file__ and not hasattr(module, "__path__")
        ]
        return replace(self._source, pickled=pickled, search_path=tuple(roots))

    def _close(self) -> None:
        if isinstance(self._started, tuple):
            self._started[0].close()
            self._started = None

    def _conclude(self, run: Run, plan: Plan, key: CaseKey) -> None:
        __tracebackhide__ = True
        planned = plan.case_for(key)
        if not (finding := planned.settled):
            finding, output, _ = run.result(planned)
            print(printable(output), end="")
        if planned.known or planned.known_parts:
            self._refuse_mended_entries(run, plan, planned)
        is_due = key in plan.cases and find_requirement(key.requirement).level is Level.MUST
        if finding.outcome is Outcome.NOT_RUN and is_due:
            pytest.fail(printable(f"{key} did not run. {finding.message}"), pytrace=False)
        if finding.outcome.skipped:
            pytest.skip(printable(finding.message))
        if finding.outcome is not Outcome.PASSED:
            test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
            rerun = f"pytest {shlex.quote(test)}"
            failure = explain_failure(planned, finding, rerun, strict=self._settings.strict)
            if failure.excuse:
                pytest.xfail(failure.excuse)
            pytest.fail(failure.text, pytrace=False)

    def _refuse_mended_entries(self, run: Run, plan: Plan, planned: PlannedCase) -> None:
        """An entry holds while any of its cases fails, so its other cases are run too."""
        __tracebackhide__ = True
        key, profile = planned.key, plan.profiles[planned.component]
        entries = [
            entry
            for entry in self._settings.known_failures
            if entry.requirement == key.requirement
            and entry.covers(key._replace(case=entry.case or key.case), profile)
            and (entry.case or key.case).partition(PART_OF)[0] == key.case
        ]
        findings = {
            other.key: run.result(other).finding
            for other in plan.to_run
            if (other.key.requirement, other.key.device) == (key.requirement, key.device)
            and (other.key == key or any(entry.covers(other.key, profile) for entry in entries))
        }
        for problem in mended_known_failures(plan, findings, entries, key.device):
            pytest.fail(printable(problem.message), pytrace=False)


def _listed(target: object) -> list[Adapter | type[Adapter]]:
    try:
        if adapters := listed_adapters(target, f"{target!r:.80}"):
            return adapters
    except ProtocolError as error:
        raise UsageError(str(error)) from None
    raise UsageError("The list of adapters is empty.")


def _class_of(adapter: Adapter | type[Adapter]) -> type[Adapter]:
    return adapter if isinstance(adapter, type) else type(adapter)
