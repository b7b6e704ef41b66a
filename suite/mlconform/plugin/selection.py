"""After collection: load the target, plan the run, and route each check to where it runs."""

from collections.abc import Collection, Sequence

import pytest

from mlconform.earlier_reports import remove_earlier_reports
from mlconform.errors import UsageError
from mlconform.outcome import CaseKey, Finding, Outcome
from mlconform.plugin.cases import key_of
from mlconform.plugin.findings import RunElsewhere, StandIn
from mlconform.plugin.loaded import LoadedTarget
from mlconform.plugin.planning import Target, make_plan
from mlconform.plugin.state import (
    ADAPTERS,
    PLAN,
    PLANNED_CASE,
    SETTINGS,
    WRONG_DEFAULTS,
    has_our_options,
    option_value,
)
from mlconform.report.plan import Plan, PlannedCase
from mlconform.spec import find_requirement


class Selection:
    def __init__(self) -> None:
        self._collected_a_check = False

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected_a_check |= key_of(item) is not None

    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        settings = config.stash[SETTINGS]
        unwanted = [
            item
            for item in items
            if (key := key_of(item))
            and (
                (settings.requirements and key.requirement not in settings.requirements)
                or (settings.components and _component(key) not in settings.components)
            )
        ]
        _deselect(config, items, unwanted)

    # Later than any plugin's choice of items, and before xdist announces them.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        checks = {item: key for item in session.items if (key := key_of(item))}
        if config.getoption("collectonly"):
            return
        if checks or (self._collected_a_check and not session.items):
            # Only now is it known that a run with no option of ours is about the checks.
            remove_earlier_reports(lambda name: option_value(config, name))
        if session.testsfailed:
            return
        if not checks:
            if has_our_options(config) or (self._collected_a_check and not session.items):
                config.stash[PLAN] = _nothing_selected(self._collected_a_check)
            return
        try:
            config.stash[PLAN] = _prepare(session, checks)
        except UsageError as error:
            config.stash[PLAN] = str(error)
            session.items.clear()


def _component(key: CaseKey) -> str:
    return find_requirement(key.requirement).component


def _deselect(
    config: pytest.Config, items: list[pytest.Item], unwanted: Sequence[pytest.Item]
) -> None:
    if unwanted:
        config.hook.pytest_deselected(items=unwanted)
        dropped = set(unwanted)
        items[:] = [item for item in items if item not in dropped]


def _nothing_selected(collected_a_check: bool) -> str:
    if collected_a_check:
        return "No check executed: the filters leave none. Loosen them."
    return (
        "No check executed: pytest collected none. Pass `--pyargs mlconform.contracts`, or use "
        "`mlconform run`, which does not depend on the project's pytest settings."
    )


def _prepare(session: pytest.Session, checks: dict[pytest.Item, CaseKey]) -> Plan:
    config = session.config
    if error := config.stash.get(WRONG_DEFAULTS, None):
        raise error
    target, run = _open_target(config, sorted({_component(key) for key in checks.values()}))
    plan = make_plan(config.stash[SETTINGS], target, set(checks.values()))
    foreign = [item for item, key in checks.items() if _component(key) not in plan.profiles]
    _deselect(config, session.items, foreign)
    session.items[:] = [
        _routed(item, checks[item], plan, run) if item in checks else item for item in session.items
    ]
    return plan


def _open_target(
    config: pytest.Config, components: Collection[str]
) -> tuple[Target, RunElsewhere | None]:
    settings = config.stash[SETTINGS]
    debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
    if debugging or option_value(config, "in-process"):
        loaded = LoadedTarget(settings, components)
        config.stash[ADAPTERS] = loaded.adapters
        return loaded, None
    # Imported late: other people's pytest runs need no psutil.
    from mlconform.plugin.isolation.supervisor import Supervisor

    supervisor = Supervisor(settings, components)
    config.add_cleanup(supervisor.close)
    supervisor.start()
    return supervisor, supervisor.run


def _routed(item: pytest.Item, key: CaseKey, plan: Plan, run: RunElsewhere | None) -> pytest.Item:
    planned = plan.cases.get(key)
    if planned is None:
        unused = plan.profiles[_component(key)].unused_devices[key.device]
        skip = Finding(Outcome.NOT_RUN, f"Not run on {key.device}: {unused}.")
        planned = PlannedCase(key, per_device=True, selected=True, settled=skip)
    if planned.settled or run:
        item = StandIn.replacing(item, run)
    item.stash[PLANNED_CASE] = planned
    return item
