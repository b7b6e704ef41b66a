"""A downstream's first steps: a skeleton, and settings in pyproject.toml."""

import pytest

from mlconform.core.spec import specs

ADAPTER = "from test_known_failures import Broken as Mine"
RAISES = """
from toys.sound import Full, ToyAverage

class Mine(Full):
    class average_class(ToyAverage):
        def save(self, folder):
            raise OSError("first\\nsecond")
"""
TABLE = """
[tool.mlconform]
target = "tests/adapter.py:Mine"
requirement = ["EMA-19", "EMA-31"]
known-failures = "tests/known.toml"
junit = "out.xml"
strict = true
timeout = 30
"""


@pytest.mark.parametrize("component", sorted(specs().keys() - {"script"}))
def test_a_skeleton_says_what_to_fill_in_and_blames_nobody(project, component):
    hint = project.mlconform("init", component, "--output=mine.py").stdout

    run = project.run(hint.split()[-1])

    (error,) = (result for result in run.report["results"] if result["outcome"] == "error")
    assert "NotImplementedError: " in error["message"]
    assert (run.status, run.having("passed", "failed")) == (2, set())
    assert project.mlconform("init", component).stdout == (project.folder / "mine.py").read_text()


def test_init_overwrites_nothing(project):
    path = project.write("mine.py", "precious")

    run = project.mlconform("init", "ema", "--output=mine.py")

    assert (run.status, path.read_text()) == (2, "precious")
    assert "'mine.py': File exists" in run.stderr


def test_init_writes_only_what_run_can_load(project):
    assert "ends in .py" in project.mlconform("init", "ema", "--output=mine").stderr


@pytest.fixture
def configured(project):
    project.write("pyproject.toml", TABLE)
    project.write("tests/adapter.py", ADAPTER)
    project.write("tests/known.toml", '[EMA-31]\nreason = "r"')
    return project


@pytest.mark.parametrize("folder", [".", "tests"])
def test_settings_come_from_the_nearest_pyproject(configured, folder):
    root = configured.folder
    configured.folder = root / folder

    run = configured.run()

    assert [problem["message"] for problem in run.report["problems"]] == ["Broken: EMA-19."]
    assert run.having("passed", "failed") == {"EMA-19", "EMA-31"}
    assert (root / "out.xml").exists()
    assert run.report["target"] == "tests/adapter.py:Mine"


def test_another_spelling_of_the_target_gets_its_known_failures(configured):
    assert configured.run("./tests/adapter.py:Mine", "--requirement=EMA-31").status == 0


def test_a_report_does_not_replace_the_adapter(configured):
    run = configured.run("--html=tests/adapter.py")

    assert (run.status, (configured.folder / "tests/adapter.py").read_text()) == (2, ADAPTER)


def test_a_report_that_cannot_be_written_shows_in_the_others(project):
    project.write("gone/file", "")
    project.write("mine.py", "import shutil\nfrom toys.sound import Full\nshutil.rmtree('gone')")

    run = project.run("mine.py:Full", "--requirement=EMA-01", "--junit=gone/out.xml")

    assert run.status == run.report["exit_status"] == 2


def test_they_hold_under_pytest_too(configured):
    run = configured.pytest(
        "--pyargs", "mlconform.contracts", "--mlconform-json=report.json", "-n2"
    )

    assert (run.status, run.result("EMA-31")["known"]) == (1, True)


def test_the_command_line_wins(configured):
    assert configured.run("--requirement=EMA-15").having("passed", "failed") == {"EMA-15"}


def test_another_target_does_not_get_this_ones_known_failures(configured):
    run = configured.run("toys.sound:Full", "--requirement=EMA-31")

    assert run.status == 0, run.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('known_failures = "k"', "Did you mean 'known-failures'?"),
        ('strict = "yes"', "Make it true or false"),
        ("device = [1]", "list of quoted names"),
        ("json = true", "one quoted string"),
        ('target = "timn"', "Unknown target 'timn'"),
    ],
)
def test_a_wrong_setting_is_named_and_stops_only_our_checks(project, line, message):
    project.write("pyproject.toml", f"[tool.mlconform]\n{line}\n")
    project.write("pytest.ini", "[pytest]")
    project.write("test_own.py", "def test_own(): assert True")

    run = project.run()

    assert run.status == 2
    assert message in run.stderr
    assert "pyproject.toml" in run.stderr or "target" in line
    assert project.pytest("test_own.py").status == 0
    assert project.pytest("--pyargs", "mlconform.contracts").status == 2


def test_a_pyproject_that_is_no_toml_is_named(project):
    project.write("pyproject.toml", "[tool.mlconform]\nstrict = \n")

    assert "pyproject.toml. It is not valid TOML" in project.run().stderr


def test_a_misspelt_declaration_is_refused(project):
    adapter = "class Mine(EmaAdapter):\n convention = 1\n model = average = lambda s, a, b: 0"
    project.write("mine.py", f"from mlconform.contracts.ema import EmaAdapter\n{adapter}")

    assert "Did you mean `conventions`?" in project.run("mine.py:Mine").stderr


def test_an_exception_is_its_own_likely_cause(project):
    project.write("mine.py", RAISES)

    run = project.run("mine.py:Mine", "--requirement=EMA-22", "--json=r.json")

    assert "OSError: first" in run.stdout
    assert "Likely cause" not in run.stdout
    assert 'To be explained: OSError: first"' in project.mlconform("baseline", "r.json").stdout
