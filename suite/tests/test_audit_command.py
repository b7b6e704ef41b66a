"""`mlconform audit` as it is typed, and what it says of a command that cannot be judged."""

import shlex
import sys

import pytest

from mlconform.checking import Unanswered
from mlconform.core.errors import UsageError
from mlconform.core.settings import parse_settings
from mlconform.execution import commands, landlock

NEVER_ZEROES = """\
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
"""
PYTHON = shlex.quote(sys.executable)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-program", "There is no program 'no-such-program'"),
        ("docker run trainer", "Run mlconform itself where the training runs"),
        ("train.py", "put `python` before it"),
        ("SEED=1 python", "put `env` before it"),
        (f"{PYTHON} -c '1 / 0'", "status 1, before its first update.\n  Its last output:"),
        (f"{PYTHON} -c 'print(chr(27), input())'", "It waits for input"),
        (f"{PYTHON} -c 'import os; os.abort()'", "ended with signal 6"),
        (f"{PYTHON} -c pass", "none of its processes imported torch"),
    ],
)
def test_a_command_that_cannot_be_judged_is_an_error(project, command, message):
    project.write("train.py", "")

    run = project.mlconform("audit", "--json=report.json", "--", *shlex.split(command))

    assert message in run.stdout
    assert (run.status, run.having("passed", "failed")) == (2, set())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give the command that trains"),
        (["python", "train.py"], "Put `--` before the command"),
        (["--steps=0", "--", "python"], "--steps is '0'"),
        (["--writable=absent", "--", "python"], "'absent', which does not exist"),
        (["--resume-args", "--tag 'a", "--", "python"], "no closing quotation"),
        (["--requirement=EMA-01", "--", "python"], "has no ema adapter"),
    ],
)
def test_a_wrong_call_is_refused(project, arguments, message):
    run = project.mlconform("audit", *arguments)

    assert (run.status, message in run.stderr) == (2, True), run.stderr


def test_the_commands_own_options_are_not_ours(project):
    path = project.write("mine.json", '{"exit_status": 0}')

    project.mlconform("audit", "--", "no-such-program", "--json", "mine.json", "--", "-h")

    assert path.exists()


def test_without_landlock_it_asks_for_a_flag(monkeypatch, tmp_path):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    options = {"folder": tmp_path, "variables": {}, "first_on_path": tmp_path, "writable": []}
    options["output"] = tmp_path / "output"

    with pytest.raises(Unanswered, match="--unconfined"):
        commands.open_command(["true"], **options, may_be_unconfined=False).__enter__()
    with commands.open_command(["true"], **options, may_be_unconfined=True) as command:
        assert command.output() == ""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path / "data")

    def settings(table, **typed):
        (tmp_path / "pyproject.toml").write_text(f"[tool.mlconform]\n{table}")
        return parse_settings(typed.get)

    return settings


@pytest.mark.parametrize("command", ["\"python  'a b.py' {out}\"", '["python", "a b.py", "{out}"]'])
def test_pyproject_holds_a_command(settings, tmp_path, command):
    found = settings(f'command = {command}\nresume-args = "-r"\nsteps = 5\nwritable = ["data"]')

    assert found.script == {
        "command": ("python", "a b.py", "{out}"),
        "resume_args": ("-r",),
        "steps": 5,
        "writable": (tmp_path / "data",),
        "unconfined": False,
        "folder": tmp_path,
    }


def test_its_settings_are_not_those_of_another_target(settings):
    table = 'command = "python a.py"\nsteps = 5\nstrict = true'

    other, framework = settings(table, command="python b.py"), settings(table, target="timm")

    assert (other.command[1], other.steps, other.strict) == ("b.py", None, True)
    assert (framework.script, framework.strict) == (None, True)


@pytest.mark.parametrize("table", ['command = "a"\ntarget = "timm"', "steps = 5", "command = 1"])
def test_a_wrong_table_is_refused(settings, table):
    with pytest.raises(UsageError, match="command"):
        settings(table)


@pytest.mark.framework("torch")
def test_a_failure_names_the_line_and_its_rerun_works_with_a_known_failure(project):
    script = project.write("train.py", NEVER_ZEROES)

    run = project.audit("--steps=3", "--resume-args", "--resume", script=script)

    failure = run.result("RUN-03")
    assert failure["message"].startswith("train.py:5, at update 2: ")
    assert (run.status, run.having("failed")) == (1, {"RUN-03"})
    assert "Run 1: without a break" in run.stderr
    project.write("known.toml", '[RUN-03]\nreason = "r"')
    _, name, *rest = shlex.split(failure["rerun"])
    again = project.mlconform(name, "--known-failures=known.toml", *rest)
    assert (again.status, "Known failures:\n  RUN-03" in again.stdout) == (0, True)


@pytest.mark.framework("torch")
def test_under_pytest(project):
    project.write("train.py", NEVER_ZEROES)
    options = [f"command={PYTHON} train.py", "steps=3", "json=report.json"]

    run = project.pytest(
        "--pyargs", "mlconform.contracts.script", *(f"--mlconform-{o}" for o in options)
    )

    assert (run.status, run.having("failed")) == (1, {"RUN-03"})
