"""Where pytest's items run: in runners, or in pytest's own process for a debugger."""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import pytest

from mlconform.core.outcome import CaseKey, CaseRun
from mlconform.core.plan import Plan
from mlconform.core.planning import after_smoke_calls, make_plan, smoke_calls
from mlconform.core.spec import find_requirement
from mlconform.execution.loaded_target import LoadedTarget
from mlconform.execution.loading import AdapterSource
from mlconform.execution.run import Run
from mlconform.plugin.items import CaseItem
from mlconform.plugin.state import WHY_NO_FORK, option_value, settings_of


class Executor(NamedTuple):
    plan: Plan
    execute: Callable[[CaseItem], CaseRun | None]


def start_executor(config: pytest.Config, selected: Collection[CaseKey]) -> Executor:
    components = sorted({find_requirement(key.requirement).component for key in selected})
    source = AdapterSource.of(settings_of(config), tuple(components))
    is_debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
    start = _in_this_process if is_debugging or option_value(config, "in-process") else _in_runners
    return start(config, source, selected)


def _in_runners(
    config: pytest.Config, source: AdapterSource, selected: Collection[CaseKey]
) -> Executor:
    run = Run(settings_of(config), source)
    config.add_cleanup(run.close)
    plan = run.plan(selected.__contains__)
    config.stash[WHY_NO_FORK] = run.why_no_fork

    @functools.cache
    def run_ahead() -> None:
        # One of xdist's workers does not know which items it will get.
        if not run.is_serial and not hasattr(config, "workerinput"):
            run.queue(plan.to_run)

    def execute(item: CaseItem) -> CaseRun:
        run_ahead()
        return run.result(item.planned)

    return Executor(plan, execute)


def _in_this_process(
    config: pytest.Config, source: AdapterSource, selected: Collection[CaseKey]
) -> Executor:
    settings, adapters = settings_of(config), source.load()
    target = LoadedTarget(settings, source, adapters)
    config.add_cleanup(target.close)
    profiles = {component: target.profile(component) for component in sorted(adapters)}
    plan = make_plan(settings, profiles, selected.__contains__)

    def execute(item: CaseItem) -> None:
        # Closed at teardown, so that a debugger still finds the check's files.
        item.addfinalizer((stack := contextlib.ExitStack()).close)
        check = stack.enter_context(target.prepared(item.planned))
        if config.getoption("trace", False):
            pytest.set_trace()
        check()

    smoked = {call: target.smoke(*call) for call in smoke_calls(plan)}
    return Executor(after_smoke_calls(plan, smoked), execute)
