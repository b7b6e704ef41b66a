"""The fixtures of every contract. Only the contracts see them, so they shadow nobody's."""

import pytest

from mlconform.adapter import Adapter, Device
from mlconform.checking.examples import ForAll
from mlconform.plugin.state import ADAPTERS, PLANNED_CASE, SETTINGS
from mlconform.report.plan import PlannedCase
from mlconform.spec import find_requirement


def _planned(request: pytest.FixtureRequest) -> PlannedCase:
    planned: PlannedCase = request.node.stash[PLANNED_CASE]
    return planned


@pytest.fixture
def adapter(request: pytest.FixtureRequest) -> Adapter:
    """The target's adapter for the contract of this check."""
    component = find_requirement(_planned(request).key.requirement).component
    return request.config.stash[ADAPTERS][component]


@pytest.fixture
def device(request: pytest.FixtureRequest) -> Device:
    """A check that takes this runs once per device, under that device's marker."""
    return _planned(request).key.device


@pytest.fixture
def for_all(request: pytest.FixtureRequest) -> ForAll:
    """Runs a function on generated examples. A known failure is not worth shrinking."""
    thorough = request.config.stash[SETTINGS].thorough
    return ForAll(thorough=thorough, shrink=_planned(request).known_reason is None)


@pytest.fixture
def target(request: pytest.FixtureRequest) -> str:
    """The name by which another process can load the adapter."""
    return request.config.stash[SETTINGS].target


@pytest.fixture
def time_limit(request: pytest.FixtureRequest) -> float:
    """The seconds that one call may take. A check's own waits are shares of this."""
    return request.config.stash[SETTINGS].timeout
