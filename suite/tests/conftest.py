import json
import os
import subprocess
import sys
import tempfile
import types
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest

from mlconform.core.contracts import contracts
from mlconform.report.json_view import SCHEMA_FILE

TESTS = Path(__file__).parent
ROOT = TESTS.parents[1]
SOURCE_ROOTS = [ROOT / "suite", ROOT / "fixtures", ROOT / "reference_impl", TESTS]
SCHEMA = jsonschema.Draft202012Validator(json.loads(SCHEMA_FILE.read_text()))
SCHEMA.check_schema(SCHEMA.schema)


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str
    report: dict | None

    def result(self, requirement, device="cpu"):
        results = self.report["results"]
        (found,) = (r for r in results if (r["requirement"], r["device"]) == (requirement, device))
        return found

    def having(self, *outcomes):
        return {r["requirement"] for r in self.report["results"] if r["outcome"] in outcomes}

    @property
    def verdicts(self):
        return {verdict["device"]: verdict["verdict"] for verdict in self.report["verdicts"]}


def take_report(path):
    """Every report that any test sees is held against the schema."""
    if not path.exists():
        return None
    report = json.loads(path.read_text())
    SCHEMA.validate(report)
    path.unlink()
    return report


class Project:
    """A user's folder, in which commands run as real processes."""

    def __init__(self, folder, temporary):
        self.folder = folder
        self.temporary = temporary
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, SOURCE_ROOTS)),
            "TMPDIR": str(temporary),
        }
        self.environment.pop("FORCE_COLOR", None)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def start(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [sys.executable, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)

    def finish(self, process):
        try:
            stdout, stderr = process.communicate(timeout=3600)
        finally:
            process.kill()
        return Run(process.returncode, stdout, stderr, take_report(self.folder / "report.json"))

    def python(self, *arguments):
        return self.finish(self.start(*arguments))

    def mlconform(self, *arguments):
        return self.python("-P", "-m", "mlconform", *arguments)

    def run(self, *arguments):
        return self.mlconform("run", "--json=report.json", *arguments)

    def audit(self, *options, script):
        command = [sys.executable, script, "{out}"]
        return self.mlconform("audit", "--json=report.json", *options, "--", *command)

    def pytest(self, *arguments):
        # Named like the entry point, which a bare checkout does not have.
        return self.python("-m", "pytest", "-p", "mlconform.plugin", *arguments)

    def pytest_contracts(self, target, *arguments):
        options = [f"--mlconform-target={target}", "--mlconform-json=report.json"]
        return self.pytest("--pyargs", "mlconform.contracts", *options, *arguments)


@pytest.fixture
def project(tmp_path_factory):
    # Short, or a run would put its temporary files elsewhere, out of the tests' sight.
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        yield Project(tmp_path_factory.mktemp("project"), Path(temporary))


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Run the contracts on an adapter in this process, which imports torch once for all."""

    def check(adapter, *arguments, files=()):
        # Ranks are forked from a runner's parent, and would each be a new interpreter without one.
        isolation = [] if adapter.component == "distributed" else ["in-process"]
        module = types.ModuleType("under_test")
        module.adapter = adapter
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(sys, "path", list(sys.path))
        path = tmp_path / "report.json"
        # By its own name where it has one, so that a check's child process can import it.
        is_named = getattr(sys.modules[adapter.__module__], adapter.__name__, None) is adapter
        target = f"{adapter.__module__}:{adapter.__name__}" if is_named else "under_test:adapter"
        options = [f"target={target}", *isolation, f"json={path}"]
        status = pytest.main(
            [
                *("-q", "--tb=no", "--disable-plugin-autoload", "-p", "no:cacheprovider"),
                *(
                    "-p",
                    "no:unraisableexception",
                    *(files or [str(contracts()[adapter.component].folder)]),
                ),
                *(f"--mlconform-{option}" for option in options),
                *arguments,
            ]
        )
        return Run(status, "", "", take_report(path))

    return check
