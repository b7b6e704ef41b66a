"""However a run ends, no report of an earlier one is left to pass for its own."""

import pytest

from mlconform.report.json_view import read_json
from mlconform.report.views import VIEWS
from test_isolation import start_hanging
from test_stored_formats import FORMAT_1

PYTEST = ["-m", "pytest", "-p", "mlconform.plugin"]
RUN = ["-m", "mlconform", "run"]
TABLE = "".join(f'{view} = "r.{view}"\n' for view in VIEWS)


def options(prefix=""):
    return [f"--{prefix}{view}=r.{view}" for view in VIEWS]


@pytest.fixture
def left(project):
    report = read_json(str(FORMAT_1 / "report.json"))
    for view, render in VIEWS.items():
        project.write(f"r.{view}", render(report))
    return lambda: {path.suffix[1:] for path in project.folder.glob("r.*")}


@pytest.mark.parametrize(
    "command",
    [
        [*RUN, "timmm", *options()],
        [*RUN, "absent:Adapter", *options()],
        [*RUN, *options(), "--strcit"],
        [*RUN, *options(), "--timeout"],
        [*PYTEST, *options("mlconform-"), "--mlconform-device=cuda"],
        [*PYTEST, *options("mlconform-"), "--no-such-option"],
    ],
    ids=["target", "import", "flag", "value", "pytest's device", "pytest's flag"],
)
def test_a_wrong_call(project, left, command):
    assert project.python(*command).status in (2, 4)
    assert left() == set()


@pytest.mark.parametrize("head", ["[tool.mlconform]\nstrcit = true", "[tool.mlconfrom]"])
@pytest.mark.parametrize("command", [RUN, [*PYTEST, "--pyargs", "mlconform.contracts.ema"]])
def test_wrong_settings(project, left, head, command):
    project.write("pyproject.toml", f"{head}\n{TABLE}")

    assert project.python(*command).status == 2
    assert left() == set()


def test_a_kill(project, left):
    process = start_hanging(project, *RUN, "toys.unruly:hangs", "--requirement=EMA-32", *options())

    process.kill()
    project.finish(process)

    assert left() == set()


@pytest.mark.parametrize(
    "command",
    [[*RUN, "--help"], [*PYTEST, "test_own.py"], [*PYTEST, "--co", "--mlconform-strict"]],
    ids=["help", "own tests", "collection"],
)
def test_what_is_no_run_of_the_checks_leaves_them(project, left, command):
    project.write("pyproject.toml", f"[tool.mlconform]\n{TABLE}")
    project.write("test_own.py", "def test_own(): assert True")

    assert project.python(*command).status == 0
    assert left() == set(VIEWS)


def test_a_wrong_call_removes_no_file_of_another_kind(project):
    files = [project.write(name, "{}") for name in ("README.md", "config.json")]

    run = project.mlconform("run", "absent:Adapter", "--markdown=README.md", "--json=config.json")

    assert (run.status, [file.read_text() for file in files]) == (2, ["{}", "{}"])
