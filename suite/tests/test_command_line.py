"""`mlconform` and its plugin, as a user meets them."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

from mlconform.core.spec import find_requirement
from mlconform.core.targets import shipped_targets

FRAMEWORKS = {"torch", "tensorflow", "keras", "timm", "lightning", "diffusers", "mmengine", "jax"}
ONE = "--requirement=EMA-31"
ADAPTER = "from toys.sound import Minimal as Mine"
SLOW_IN_EMA_32 = "from toys.unruly import *\nSlow = misbehaving(lambda: time.sleep(2))"


def imported(project, *arguments):
    run = project.python("-X", "importtime", *arguments)
    assert run.status == 0, run.stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [["--help"], ["explain", "EMA-08"], ["list"]])
def test_light_commands_import_no_framework(project, arguments):
    modules = imported(project, "-m", "mlconform", *arguments)

    assert "mlconform" in modules
    assert not modules & FRAMEWORKS


def test_the_plugin_imports_next_to_nothing(project):
    heavy = FRAMEWORKS | {"numpy", "hypothesis", "rich", "psutil"}

    assert not imported(project, "-c", "import mlconform.plugin") & heavy


def test_explain(project):
    requirement = find_requirement("EMA-08")

    text = " ".join(project.mlconform("explain", "ema-08").stdout.split())

    assert text.startswith(f"EMA-08 MUST {requirement.statement}")
    assert all(part in text for part in (requirement.why, *map(str, requirement.causes), "tied:"))


def test_list_names_every_target(project):
    lines = project.mlconform("list").stdout.splitlines()

    assert {line.split()[0] for line in lines[1:]} >= set(shipped_targets())


@pytest.mark.parametrize(
    ("file", "source", "target"),
    [
        ("mine.py", ADAPTER, "mine:Mine"),
        ("sub folder/my-adapter.py", ADAPTER, "sub folder/my-adapter.py:Mine"),
        ("sub/numpy.py", f"import numpy\nnumpy.ones(1)\n{ADAPTER}", "sub/numpy.py:Mine"),
        ("mine.py", f"{ADAPTER}\ninstance = Mine()", "mine.py:instance"),
        ("mine.py", f"{ADAPTER}\nseveral = [Mine]", "mine.py:several"),
    ],
)
def test_the_forms_of_a_target(project, file, source, target):
    project.write(file, source)

    run = project.run(target, ONE)

    assert (run.status, run.report["target"], run.having("passed")) == (0, target, {"EMA-31"})


def test_a_target_from_an_entry_point(project):
    project.write("mine-1.dist-info/METADATA", "Name: mine\nVersion: 1")
    project.write("mine-1.dist-info/entry_points.txt", "[mlconform.targets]\ntoy = toys.sound:Full")
    project.environment["PYTHONPATH"] += f":{project.folder}"

    assert project.run("toy", ONE).status == 0
    assert "installed as toys.sound:Full" in project.mlconform("list").stdout


@pytest.mark.framework("torch")
def test_a_failure_reads_well_and_its_rerun_line_works(project):
    run = project.run("timm", "--requirement=EMA-08")

    assert run.stdout.splitlines()[2:7] == [
        "EMA-08 MUST  A tensor shared under several names is updated once per update.",
        "  [buffer, parameter] embed.weight after update 1 (decay 0.9, 0 -> 1): "
        "got 0.19, expected 0.1 +/- 5e-07",
        "  This is what updating twice gives.",
        "  Likely cause: Walking state_dict() visits a tied tensor once per name.",
        "  Rerun: mlconform run timm --requirement EMA-08",
    ]
    again = project.mlconform(*shlex.split(run.result("EMA-08")["rerun"])[1:])
    assert (again.status, again.stdout) == (1, run.stdout)


@pytest.mark.parametrize(
    "folder", ["実験\u30001", "-dash", "it's 100%\t\\n\n\u202e\udcff"], ids=ascii
)
def test_the_printed_rerun_command_works_in_a_shell(project, folder):
    project.write(f"{folder}/mine.py", "from toys.unruly import raises_markup")
    first = project.run("--requirement=EMA-32", "--", f"{folder}/mine.py:raises_markup")
    command = first.stdout.partition("Rerun: mlconform ")[2].partition("\n")[0]

    again = subprocess.run(
        ["sh", "-c", f'"$0" -m mlconform {command}', sys.executable],
        cwd=project.folder,
        env=project.environment,
        capture_output=True,
        check=False,
    )

    assert (first.status, again.returncode) == (1, 1), again.stderr


def test_an_exceptions_text_stays_text(project):
    run = project.run("toys.unruly:raises_markup", "--requirement=EMA-32")

    assert "ValueError: [bold red]<b>&amp;[/] \\x1b[2J caf\xe9 \\udcff" in run.stdout
    assert "[bold red]<b>&amp;[/] \x1b[2J caf\xe9" in run.result("EMA-32")["message"]
    assert "chatter" not in run.stdout + run.stderr


def test_a_terminal_without_unicode_gets_escapes(project):
    project.environment["PYTHONIOENCODING"] = "ascii"

    assert "caf\\xe9" in project.run("toys.unruly:raises_markup", "--requirement=EMA-32").stdout


def test_progress_is_marks_in_a_log_and_a_bar_on_a_terminal(project):
    arguments = ["run", "toys.unruly:raises_markup", ONE, "--requirement=EMA-32"]
    assert project.mlconform(*arguments).stderr in (".F\n", "F.\n")

    project.environment["TERM"] = "xterm"
    screen, terminal = pty.openpty()
    process = project.start("-m", "mlconform", *arguments, stderr=terminal)
    os.close(terminal)
    shown = subprocess.run(["cat"], stdin=screen, capture_output=True, check=False).stdout.decode()
    os.close(screen)

    assert project.finish(process).status == 1
    assert "Loading toys.unruly:raises_markup" in shown
    assert "100%" in shown


def test_every_way_to_run_gives_the_same_report(project):
    target = "toys.unruly:raises_markup"
    # One that passes, one that fails, one that is unsupported, and one with generated examples.
    project.write(
        "pyproject.toml", '[tool.mlconform]\nrequirement = ["EMA-31", "EMA-32", "EMA-24", "EMA-04"]'
    )

    serial = project.run(target, "-n", "1")
    others = [
        project.run(target, "-n", "2"),
        project.pytest_contracts(target),
        project.pytest_contracts(target, "-n", "2"),
        project.pytest_contracts(target, "--mlconform-in-process"),
    ]

    assert serial.status == 1
    assert [(run.status, run.report) for run in others] == [(1, serial.report)] * 4
    assert "chatter from the framework" in others[1].stdout


def test_a_requirement_is_all_that_is_told_of(project):
    lines = project.run("toys.sound:Minimal", ONE).stdout.splitlines()

    assert lines[1:] == ["", "EMA-31 on cpu: passed"]


@pytest.mark.parametrize("is_pytest", [False, True], ids=["run", "pytest"])
def test_durations_name_the_slowest_cases(project, is_pytest):
    project.write("slow.py", SLOW_IN_EMA_32)
    options = [ONE, "--requirement=EMA-32", "--durations=1"]

    if is_pytest:
        run = project.pytest_contracts("slow.py:Slow", *(f"--mlconform{o[1:]}" for o in options))
    else:
        run = project.run("slow.py:Slow", *options)

    (line,) = re.findall(r"^ +([\d.]+) s  (.*)", run.stdout, re.MULTILINE)
    assert line[1] == "EMA-32 [default] on cpu"
    assert float(line[0]) >= 2
    assert "slowest" not in json.dumps(run.report)


def test_a_run_leaves_no_file_behind(project):
    assert project.mlconform("run", "toys.sound:Minimal", "--requirement=EMA-04").status == 0
    assert list(project.folder.iterdir()) == list(project.temporary.iterdir()) == []


def test_run_ignores_the_projects_pytest_settings(project):
    project.write("pytest.ini", "[pytest]\npython_files = check_*.py\naddopts = --no-such-option")
    project.write("conftest.py", "raise SystemExit(9)")
    project.environment["PYTEST_ADDOPTS"] = "--nor-this-one"

    assert project.run("toys.sound:Minimal", ONE).status == 0


def test_pytest_that_collects_no_check_says_so(project):
    project.write("pytest.ini", "[pytest]\npython_files = check_*.py")

    run = project.pytest_contracts("toys.sound:Minimal")

    assert (run.status, "pytest collected none" in run.stdout) == (2, True)


OWN_TESTS = """
import hypothesis, pytest

@pytest.fixture
def device():
    return "mine"

@pytest.mark.gpu
def test_own(device, request):
    assert device == "mine"
    assert hypothesis.settings().max_examples == 100
    with pytest.raises(pytest.FixtureLookupError):
        request.getfixturevalue("adapter")
"""


def test_other_peoples_tests_are_left_alone(project):
    project.write("test_own.py", OWN_TESTS)

    alone = project.pytest("-q")
    strict = project.pytest("-q", "--strict-markers")

    assert (alone.status, "1 passed" in alone.stdout) == (0, True)
    assert "= mlconform =" not in alone.stdout
    assert "'gpu' not found in `markers`" in strict.stdout


def test_other_peoples_tests_count_in_a_shared_run(project):
    project.write("test_own.py", OWN_TESTS)
    arguments = ["toys.sound:Minimal", "test_own.py", "--mlconform-requirement=EMA-31"]
    assert project.pytest_contracts(*arguments).status == 0

    project.write("test_own.py", "def test_own(): assert False")
    run = project.pytest_contracts(*arguments)

    assert (run.status, run.report["exit_status"]) == (1, 0)


def test_pdb_stops_in_the_adapters_process(project):
    options = ["--mlconform-target=toys.unruly:raises_markup", "-k", "EMA-32", "--pdb"]
    command = ["-m", "pytest", "-p", "mlconform.plugin", "--pyargs", "mlconform.contracts"]
    process = project.start(*command, *options, stdin=subprocess.PIPE)

    output, _ = process.communicate(
        "p sorted(m for m in __import__('sys').modules if 'toys' in m)\nc\n"
    )

    assert "'toys.unruly'" in output
