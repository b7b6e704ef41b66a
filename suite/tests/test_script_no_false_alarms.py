"""Sound scripts pass, and none passes only because nothing was checked."""

import inspect
from pathlib import Path

import pytest
import torch  # noqa: F401 (it puts these tests in torch's environment)

from toys import script, script_designs
from toys.preloaded import audited

DESIGNS = [
    kind
    for _, kind in inspect.getmembers(script_designs, inspect.isclass)
    if issubclass(kind, script.Toy)
]
ALWAYS_CHECKED = {f"RUN-{number:02}" for number in (1, 2, 3, 4, 8, 9, 14, 15, 16, 18)}
SCRIPTS = Path(__file__).with_name("toys") / "scripts"


def troubles(run):
    outcomes = ("passed", "unsupported")
    return [each["message"] for each in run.report["results"] if each["outcome"] not in outcomes]


@pytest.mark.parametrize("design", DESIGNS, ids=lambda kind: kind.__name__)
def test_a_sound_design(check, design):
    run = check(audited(design), "--mlconform-strict", "--mlconform-timeout=30")

    assert troubles(run) == []
    assert run.having("passed") >= ALWAYS_CHECKED


def test_a_save_that_is_named_in_the_arguments_is_not_killed(check):
    class Named(audited(script.Toy)):
        def __init__(self):
            super().__init__()
            self.resume_args = ["{out}/02-0.pt"]

    run = check(Named, "--mlconform-requirement=RUN-16")

    assert "names one save" in run.result("RUN-16")["message"]


@pytest.mark.parametrize(
    ("name", "resume"),
    [("compiled", []), ("with_lightning", ["--resume-args=resume"]), ("with_transformers", [])],
)
def test_a_loop_that_is_not_the_scripts_own(project, name, resume):
    run = project.audit("--strict", *resume, script=SCRIPTS / f"{name}.py")

    assert troubles(run) == []
    assert run.having("passed") >= ALWAYS_CHECKED - {"RUN-16"}
