"""Each real framework fails exactly what its known-failures file says, and each has a proof."""

import ast
import re
from pathlib import Path

import psutil
import pytest

from mlconform.loading import shipped_targets
from mlconform.report.known_failures import read_known_failures

TESTS = Path(__file__).parent
OTHERS = sorted(name for name in shipped_targets() if not name.startswith("reference"))
DEADLOCKS = {"mlgo": {"COL-17", "COL-19"}}
pytestmark = pytest.mark.parametrize("target", OTHERS)


def known_failures_file(target):
    return TESTS / "known_failures" / f"{target}.toml"


def test_its_failures_are_the_known_ones(project, target):
    path = known_failures_file(target)

    # Below the default, which shortens the wait at each of MindSpore's stalls and MLGO's hangs.
    timeout = f"--timeout={40 if target == 'mlgo' else 60}"
    run = project.run(target, "--strict", "--device=cpu", timeout, f"--known-failures={path}")

    assert run.status == 0, run.stdout + run.stderr
    assert not run.having("not_run")
    assert run.having("hung") >= DEADLOCKS.get(target, set())
    environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    assert not [e for e in environments if e.get("TMPDIR", "").startswith(str(project.temporary))]
    # A run accepts an entry without a case while any one case fails; here all that apply must.
    for entry in read_known_failures(path):
        cases = run.result(entry.requirement)["cases"]
        covered = [c for c in cases if entry.case in (None, c["name"], c["name"].partition("/")[0])]
        assert "passed" not in {case["outcome"] for case in covered}


def test_each_failure_has_a_reproduction_that_stands_alone(target):
    # A variant such as mindspore-processes has its framework's findings too.
    names = {target, target.rpartition("-")[0]}
    names |= {f"{target}-{component}" for component in shipped_targets()[target]}
    paths = (TESTS / "findings" / f"test_{name.replace('-', '_')}_findings.py" for name in names)
    source = "".join(path.read_text() for path in paths if path.exists())

    functions = [node.name for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    matches = (re.match(r"test_([a-z]+)_(\d+)_", name) for name in functions)
    reproduced = {f"{match[1].upper()}-{match[2]}" for match in matches if match}

    assert reproduced == {e.requirement for e in read_known_failures(known_failures_file(target))}
    assert "mlconform" not in source
