"""The workflows are valid, ours covers what tox has, and tox covers the tests and targets."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from manual import ROOT, blocks, text_of
from mlconform.core.spec import specs
from mlconform.core.targets import target_folders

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


@pytest.fixture(scope="module")
def tox(tmp_path_factory):
    """Each environment's settings, as tox resolves them."""
    keys = ["deps", "commands", "commands_pre", "labels", "framework", "set_env"]
    options = ["--no-provision", "--workdir", tmp_path_factory.mktemp("tox"), "--colored=no"]
    command = [sys.executable, "-m", "tox", "config", *options, "-e", "ALL", "-k", *keys]
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(subprocess.check_output(command, cwd=ROOT, text=True))
    return {name.removeprefix("testenv:"): parser[name] for name in parser.sections()}


@pytest.fixture(scope="module")
def plain(tox):
    names = re.search(r"^env_list = (.*)", text_of("tox.ini"), re.M)[1].split(", ")
    return [tox[name] for name in names]


def test_every_environment_has_a_job(tox):
    workflow = text_of(WORKFLOW)
    named = re.findall(r"[\w-]+", " ".join(re.findall(r'(?:tox:|tox"? -e) (.*)', workflow)))
    unlabelled = {name for name, each in tox.items() if each.get("labels") == ""}

    assert "tox list --no-desc -m targets" in workflow
    assert "tox list --no-desc -m latest" in workflow
    assert unlabelled - set(named) == {"generate", ".pkg"}


def test_plain_tox_runs_the_tests_of_every_framework_once(plain):
    commands = "\n".join(each["commands"] for each in plain)

    chosen = re.findall(r"--framework (\w+) .*suite/tests reference_impl/tests", commands)

    assert sorted(chosen) == ["mindspore", "none", "tensorflow", "torch"]


def test_plain_tox_has_a_quick_real_target_for_each_contract(plain):
    covered = set()
    for target in (each for each in target_folders().values() if each.is_real):
        for component, part in target.components.items():
            if part.quick:
                (environment,) = (each for each in plain if each["framework"] == part.framework)
                assert_installs(environment, target)
                covered.add(component)

    # Real scripts are other people's files. The tests audit loops of Lightning and transformers.
    assert covered == specs().keys() - {"script"}


def test_each_real_target_has_an_environment_with_its_pins_and_reproductions(tox):
    labelled = {name: each for name, each in tox.items() if each.get("labels") == "targets"}
    targets = {f"target-{name}": each for name, each in target_folders().items() if each.is_real}

    assert labelled.keys() == targets.keys()
    for name, target in targets.items():
        assert_installs(labelled[name], target)
        assert f"--real-target {target.name} " in labelled[name]["commands"]
        if any(target.reproductions.glob("test_*.py")):
            assert str(target.reproductions.relative_to(ROOT)) in labelled[name]["commands"]


def test_each_framework_has_an_environment_that_upgrades_it(tox):
    labelled = {name: each for name, each in tox.items() if each.get("labels") == "latest"}
    pinned = (each for each in target_folders().values() if each.is_real and each.tests.pins)
    targets = {f"latest-{each.name}": each for each in pinned}

    assert labelled.keys() == targets.keys()
    for name, target in targets.items():
        framework = next(iter(target.tests.versions))
        assert labelled[name]["commands_pre"].endswith(f"-package={framework} {framework}")
        assert labelled[name]["commands"].startswith(f"mlconform run {target.name} --strict")


def assert_installs(environment, target):
    for name, version in target.tests.versions.items():
        step = "commands_pre" if name in target.tests.no_deps else "deps"
        assert f"{name}=={version}" in environment[step].split()


def test_every_dependency_has_a_floor_that_an_environment_installs(tox):
    project = tomllib.loads(text_of("pyproject.toml"))["project"]
    extras = {
        name: each for name, each in project["optional-dependencies"].items() if name != "all"
    }
    installs = "\n".join(each.get("commands_pre", "") for each in tox.values())

    assert sorted(re.findall(r"lowest-direct .*\.\[(\w+)\]", installs)) == sorted(extras)
    for requirements in (project["dependencies"], *extras.values()):
        for text in requirements:
            assert ">=" in {each.operator for each in Requirement(text).specifier}, text
