"""One call puts a target's checks into a user's own test suite."""

import re

import pytest

from test_isolation import leftovers

TEST_FILE = """
from mlconform import parametrize_with_checks
from test_known_failures import Broken
from toys import unruly
from toys.sound import *

class Configured(Full):
    def __init__(self, is_sound=False):
        self.is_sound = is_sound

    def average(self, model, schedule):
        assert self.is_sound
        return super().average(model, schedule)

class FailsToLoad(Full):
    class average_class(ToyAverage):
        def load(self, folder):
            raise OSError

@parametrize_with_checks({arguments})
def test_conformance(check):
    check()
"""


@pytest.fixture
def outcomes(project):
    def outcomes(arguments, *options):
        project.write("tests/test_mine.py", TEST_FILE.format(arguments=arguments))
        project.last = run = project.pytest("-v", "--strict-markers", "tests", *options)
        found = re.findall(r"test_conformance\[(\S+)\] ([A-Z]+)", run.stdout)
        found += [
            p[::-1] for p in re.findall(r"\] ([A-Z]+) \S+::test_conformance\[(\S+)\]", run.stdout)
        ]
        return dict(found)

    return outcomes


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("Configured(True)", []),
        ("[Configured(True)]", ["--import-mode=importlib"]),
        ("Full", ["-n2"]),
        ("'toys.sound:Full'", ["-W", "error"]),
    ],
)
def test_the_forms_of_a_target(outcomes, target, options):
    assert outcomes(f"{target}, requirements='ema-31'", *options) == {
        "EMA-31-update-cpu": "PASSED",
        "EMA-31-load-cpu": "PASSED",
    }


def test_a_shipped_target(outcomes):
    assert outcomes("'process-pool', requirements='COL-30'", "-k", "twice") == {
        "COL-30-twice-cpu": "PASSED"
    }


def test_a_crash_fails_one_test_and_leaves_nothing(project, outcomes):
    found = outcomes("unruly.segfaults, requirements=['EMA-32', 'EMA-24', 'EMA-31']")

    assert found["EMA-32-default-cpu"] == "FAILED"
    assert {outcome for name, outcome in found.items() if "EMA-24" in name} == {"SKIPPED"}
    assert found["EMA-31-update-cpu"] == "PASSED"
    assert "died of SIGSEGV" in project.last.stdout
    assert "Rerun: pytest 'tests/test_mine.py::test_conformance[EMA-32" in project.last.stdout
    assert project.last.status == 1
    assert not leftovers(project)


@pytest.mark.parametrize(
    ("options", "must", "should"),
    [
        ("", "FAILED", "XFAIL"),
        ("strict=True", "FAILED", "FAILED"),
        ("known_failures='known.toml'", "XFAIL", "XFAIL"),
    ],
)
def test_levels_and_known_failures(project, outcomes, options, must, should):
    project.write("known.toml", '[EMA-31]\nreason = "r"')

    found = outcomes(f"Broken, requirements=['EMA-19', 'EMA-31'], {options}")

    def worst(prefix):
        return min(
            outcome
            for name, outcome in found.items()
            if prefix in name and outcome not in ("PASSED", "SKIPPED")
        )

    assert (worst("EMA-31"), worst("EMA-19")) == (must, should)


@pytest.mark.parametrize(("target", "outcome"), [("Full", "FAILED"), ("FailsToLoad", "PASSED")])
def test_a_known_failure_must_hold_in_one_of_its_cases(project, outcomes, target, outcome):
    project.write("known.toml", '[EMA-31]\nreason = "r"')

    found = outcomes(f"{target}, known_failures='known.toml'", "-k", "EMA-31-update")

    assert found == {"EMA-31-update-cpu": outcome}
    assert ("EMA-31 now passes" in project.last.stdout) == (outcome == "FAILED")


def test_an_adapter_that_cannot_work_passes_nothing(outcomes):
    assert outcomes("Configured", "-k", "EMA-32") == {"EMA-32-default-cpu": "FAILED"}


def test_devices_are_marked(outcomes):
    assert outcomes("WithPretendGpu, requirements='EMA-32'", "-m", "gpu") == {
        "EMA-32-default-gpu": "PASSED"
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'timmm'", "Did you mean 'timm'"),
        ("rounded", "is not an adapter"),
        ("[]", "is empty"),
        ("Full, requirements='EMA-99'", "Unknown requirement"),
        ("Full, components='trainer'", "has no trainer adapter"),
    ],
)
def test_a_wrong_argument_is_named(project, outcomes, arguments, message):
    assert outcomes(arguments) == {}
    assert (project.last.status, message in project.last.stdout) == (2, True)
