"""What the parts of the plugin hand to each other."""

from collections.abc import Mapping
from typing import Any

import pytest

from mlconform.adapter import Adapter
from mlconform.errors import UsageError
from mlconform.report.model import Report
from mlconform.report.plan import Plan, PlannedCase
from mlconform.settings import OPTIONS, Settings

SETTINGS = pytest.StashKey[Settings]()

WRONG_DEFAULTS = pytest.StashKey[UsageError]()
"""Raised only if the run turns out to have checks."""

PLAN = pytest.StashKey[Plan | str]()
"""The plan, or why there can be none. Absent from a pytest run that is not ours."""

REPORT = pytest.StashKey[Report | str]()
"""The report, or why there is none."""

ADAPTERS = pytest.StashKey[Mapping[str, Adapter]]()
"""Only in the process in which the checks really run."""

PLANNED_CASE = pytest.StashKey[PlannedCase]()


def option_value(config: pytest.Config, name: str) -> Any:
    return config.getoption(f"--mlconform-{name}")


def has_our_options(config: pytest.Config) -> bool:
    return any(option_value(config, name) for name in ("target", *OPTIONS))
