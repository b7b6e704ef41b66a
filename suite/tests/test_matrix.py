"""The workflows are valid, and ours covers what tox has."""

import configparser
import os
import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from manual import ROOT, blocks, text_of

WORKFLOW = ".github/workflows/tests.yml"


@pytest.mark.parametrize(
    "workflow", [text_of(WORKFLOW), *blocks("docs/ci.md", "yaml")], ids=["ours", "downstream"]
)
def test_actionlint_accepts_it(workflow):
    if not shutil.which("actionlint") and not os.environ.get("MLCONFORM_REQUIRE_ACTIONLINT"):
        pytest.skip("It needs actionlint: micromamba install -c conda-forge actionlint")
    command = ["actionlint", "-config-file", ROOT / ".github/actionlint.yaml", "-"]

    run = subprocess.run(command, input=workflow, capture_output=True, text=True)

    assert run.returncode == 0, run.stdout + run.stderr


@pytest.fixture
def tox():
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(text_of("tox.ini"))
    return parser


def environments(tox):
    for section in tox.sections():
        if match := re.fullmatch(r"testenv:([\w-]*)(?:\{(.*)\})?([\w-]*)", section):
            for factor in (match[2] or "").split(","):
                yield match[1] + factor + match[3], tox[section]


def test_every_environment_has_a_job(tox):
    named = " ".join(re.findall(r"(?:tox:|run tox -e) (.*)", text_of(WORKFLOW)))

    assert dict(environments(tox)).keys() - set(re.findall(r"[\w-]+", named)) == set()


def test_plain_tox_runs_the_tests_of_every_framework_once(tox):
    sections = dict(environments(tox))
    pinned = [name for name in tox["tox"]["env_list"].split(", ") if name != "lowest-core"]
    commands = "".join(sections[name]["commands"] for name in pinned)

    chosen = re.findall(r"--framework (\w+)", commands)

    assert sorted(chosen) == ["mindspore", "none", "tensorflow", "torch"]


def test_every_dependency_has_a_floor_that_an_environment_installs(tox):
    project = tomllib.loads(text_of("pyproject.toml"))["project"]
    extras = {
        name: each for name, each in project["optional-dependencies"].items() if name != "all"
    }
    installed = re.findall(r"EXTRA = (\w+)", dict(environments(tox))["lowest-core"]["set_env"])

    assert sorted(installed) == sorted(extras)
    for requirements in (project["dependencies"], *extras.values()):
        for text in requirements:
            assert ">=" in {each.operator for each in Requirement(text).specifier}, text
