"""The package as users get it: away from the checkout, and with no framework installed."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from manual import ROOT, blocks, text_of

ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "PYTEST"))
} | {"PIP_COMPILE": "false"}
OWN_SETTINGS = """
[tool.pytest.ini_options]
python_files = "check_*.py"
addopts = "--strict-markers"
filterwarnings = ["error"]
markers = ["gpu: ours"]

[tool.mlconform]
requirement = ["PIPE-01"]
html = "report.html"
"""
CHECKS = ["--pyargs", "mlconform.contracts", "-o", "python_files=test_*.py"]
OWN_CONFTEST = "import pytest\n@pytest.fixture\ndef device(): return 'ours'"
OWN_TEST = """
import fixtures, pytest

@pytest.mark.gpu
def test_own(device):
    assert device == "ours" and fixtures.TempDir
"""


def run(*command, folder, **variables):
    environment = ENVIRONMENT | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """Of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("suite", "fixtures", "reference_impl"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *words, folder=folder)
    return folder


def test_the_wheel_works_in_somebody_elses_project(repository, tmp_path):
    run(sys.executable, "-m", "venv", "env", folder=tmp_path)
    pip, mlconform, its_pytest = (tmp_path / "env/bin" / n for n in ("pip", "mlconform", "pytest"))
    run(pip, "wheel", "--no-deps", repository, folder=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    run(pip, "install", "--no-compile", wheel, "fixtures", folder=tmp_path)
    (project := tmp_path / "project").mkdir()
    files = {"pyproject.toml": OWN_SETTINGS, "conftest.py": OWN_CONFTEST, "check_own.py": OWN_TEST}
    for name, text in files.items():
        (project / name).write_text(text)

    own = run(its_pytest, "-m", "gpu", folder=project)

    assert "1 passed" in own
    assert "= mlconform =" not in own
    assert not (project / "report.html").exists()
    assert "needs torch" in run(mlconform, "list", folder=project)
    assert "class MyAdapter" in run(mlconform, "init", "pipeline", folder=project)
    assert "PIPE-01 on cpu: passed" in run(mlconform, "run", folder=project)
    assert "PIPE-01" in (project / "report.html").read_text()
    assert "PIPE-01 on cpu: passed" in run(its_pytest, *CHECKS, folder=project)


def test_the_downstream_job_installs_from_git(repository, tmp_path):
    run(sys.executable, "-m", "venv", "env", folder=tmp_path)
    (project := tmp_path / "project").mkdir()
    example = blocks("docs/pipeline-adapter.md", "python")[0]
    name = re.search(r"my_adapter.py:\w+", text_of("docs/pipeline-adapter.md"))[0]
    (project / "my_adapter.py").write_text(example)
    (project / "pyproject.toml").write_text(
        f'[project]\nname = "theirs"\nversion = "1"\n[tool.mlconform]\ntarget = "{name}"'
    )
    variables = {
        "PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}",
        "MLCONFORM": f"git+{repository.as_uri()}",
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary"),
    }
    install, check = re.findall(r"- run: (.*)", blocks("docs/ci.md", "yaml")[0])
    baseline = re.findall(r"^   (mlconform .*)", text_of("docs/ci.md"), re.MULTILINE)
    setting = re.search(r"`(known-failures = .*?)`", text_of("docs/ci.md"))[1]

    first_run, record = baseline
    adopt = f"printf '\\n{setting}' >> pyproject.toml"

    for command in (install, f"{first_run} || [ $? = 1 ]", record, adopt, check):
        run("bash", "-ec", command, folder=project, **variables)

    assert "PIPE-08" in (tmp_path / "summary").read_text()
    assert "PIPE-01" in (project / "report.html").read_text()
