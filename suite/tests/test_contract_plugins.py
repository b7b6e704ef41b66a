"""A contract in another package works as ours do. The example is the manual's."""

import re
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest

import mlconform.checking
from manual import blocks, text_of

PAGE = "docs/writing-a-contract.md"
FILES = {
    block.partition("\n")[0].removeprefix("# "): block
    for language in ("toml", "python")
    for block in blocks(PAGE, language)
    if block.startswith("# ")
}
SPEC, CHECKS = "schedule_contract/spec.toml", "schedule_contract/checks/test_warmup.py"
TARGET = "my_adapter.py:OffByOne"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("contract")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=folder, check=True
    )
    (built,) = folder.glob("dist/*.whl")
    return built


@pytest.fixture
def site(project, wheel):
    site = project.folder / "site"
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--offline", "--no-cache"]
    subprocess.run([sys.executable, "-m", "uv", *install, "--target", site, wheel], check=True)
    project.environment["PYTHONPATH"] += f":{site}"
    project.write("my_adapter.py", FILES["my_adapter.py"])
    return site


def test_it_gives_the_verdict_that_the_manual_shows(project, site):
    command, *shown = blocks(PAGE, "console")[0].splitlines()

    run = project.run(*command.split()[3:], "--html=r.html", "--junit=r.xml")

    assert [line for line in shown if line not in run.stdout.splitlines() and line != "..."] == []
    assert (run.status, run.verdicts) == (1, {"cpu": "not_conformant"})
    assert "Warm-up reaches" in (project.folder / "r.html").read_text()
    assert ET.parse(project.folder / "r.xml").find(".//failure") is not None
    assert "short, long" in project.mlconform("explain", "lr-1").stdout


def test_a_sound_adapter_conforms_under_pytest(project, site):
    project.write("my_adapter.py", FILES["my_adapter.py"].replace("(warmup + 1)", "max(warmup, 1)"))

    run = project.pytest_contracts(TARGET)

    assert (run.status, run.verdicts) == (0, {"cpu": "conformant"})
    assert "2 passed" in run.stdout


def test_its_report_serves_as_a_baseline_and_opens_without_it(project, site):
    project.mlconform("run", TARGET, "--json=r.json")
    project.mlconform("baseline", "r.json", "--output=known.toml")
    assert project.run(TARGET, "--known-failures=known.toml").status == 0

    site.rename(project.folder / "uninstalled")
    run = project.mlconform("compare", "r.json", "r.json", "--html=c.html", "--markdown=c.md")

    assert (run.status, "LR-01" in run.stdout) == (0, True)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (SPEC, 'level = "MUST"', 'level = "must"', "In [requirements.LR-01]: Unknown level"),
        (SPEC, "why =", "whi =", "Did you mean 'why'?"),
        (SPEC, 'needs = ["warmup"]', 'needs = ["warm-up"]', "Did you mean 'warmup'?"),
        (SPEC, 'needs = ["warmup"]', 'needs = "warmup"', "Make it a list"),
        (SPEC, "LR-01", "LR-1", "two digits"),
        (SPEC, "LR-01", "EMA-01", "both define EMA-01"),
        (SPEC, "version = 1", "version 1", "not valid TOML"),
        (CHECKS, "@requirement(", "(", "LR-01 of the contract 'schedule' has no check"),
        (CHECKS, '"long"', '"short"', "two cases of one name"),
        (CHECKS, "Violation, call", "Violations, call", "do not import. ImportError"),
        (CHECKS, "(adapter, warmup)", "(adapter, warmup, tmp_path)", "parameter 'tmp_path'"),
        ("schedule_contract/checks/__init__.py", "def smoke", "def smoky", "no function smoke"),
        ("*/entry_points.txt", "= schedule_contract", "= absent", "names no package"),
        ("*/entry_points.txt", "schedule =", "ema =", "provide the contract 'ema'"),
    ],
)
def test_a_mistake_in_it_is_named(project, site, file, old, new, message):
    (path,) = site.glob(file)
    path.write_text(path.read_text().replace(old, new))

    run = project.run(TARGET)

    assert (run.status, message in run.stdout + run.stderr) == (2, True), run.stdout + run.stderr
    assert "Traceback" not in run.stdout + run.stderr


def test_a_broken_contract_does_not_stop_a_projects_own_tests(project, site):
    (site / SPEC).write_text("broken")
    project.write("test_own.py", "def test_own(): assert True")

    assert project.pytest("test_own.py").status == 0
    assert project.pytest("--pyargs", "mlconform.contracts").status == 2


def test_the_manual_names_all_that_is_public():
    named = set(re.findall(r"`(\w+)`", text_of(PAGE)))

    assert set(mlconform.checking.__all__) - named == set()


def test_a_cause_is_shown_only_for_its_own_cases(project, site):
    causes = '{ cases = ["short"], text = "Too short." }, { cases = ["long"], text = "Too long." }'
    spec = FILES[SPEC].replace('"The step counter is off by one."', causes)
    (site / SPEC).write_text(spec)
    project.write("my_adapter.py", FILES["my_adapter.py"].replace("warmup + 1", "max(warmup, 2)"))

    run = project.run(TARGET, "--html=r.html")

    for text in (run.stdout, (project.folder / "r.html").read_text()):
        assert re.findall(r"Likely cause: ([\w ]+)", text) == ["Too short"]


def test_a_hang_in_a_scenario_lists_its_steps(project, site):
    (site / CHECKS).write_text(
        """
import time
from mlconform.checking import requirement

@requirement("LR-01")
def test_scenarios(for_all):
    def run(scenario):
        scenario.step("Make a schedule.")
        if "resume" in scenario:
            scenario.step("Resume it.")
            time.sleep(600)

    for_all.scenarios(run, ["resume"])
"""
    )

    result = project.run(TARGET, "--timeout=2").result("LR-01")

    assert result["outcome"] == "hung"
    assert result["message"].endswith("scenario resume:\n  1. Make a schedule.\n  2. Resume it.")
