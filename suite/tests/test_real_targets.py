"""Each real framework fails exactly what its known-failures file says.

This runs the quick targets, or the one that `--real-target` names.
"""

import json
import os
from pathlib import Path

import psutil
import pytest

from findings_page import known_failures, real_targets, verdict
from frameworks import needing
from mlconform.core.errors import unknown
from mlconform.core.spec import specs


def pytest_generate_tests(metafunc):
    targets = {target.name: target for target in real_targets()}
    if name := metafunc.config.getoption("real_target"):
        if name not in targets:
            pytest.fail(unknown("real target", name, targets), pytrace=False)
        runs = [pytest.param(targets[name], list(targets[name].components), id=name)]
    else:
        runs = [
            needing(part.framework, target, [component], id=f"{target.name}-{component}")
            for target in targets.values()
            for component, part in target.components.items()
            if part.quick
        ]
    metafunc.parametrize(("target", "components"), runs)


def test_its_failures_are_the_known_ones(project, request, target, components):
    options = [f"--component={name}" for name in components] + [f"--timeout={target.tests.timeout}"]
    if target.known_failures.exists():
        options.append(f"--known-failures={target.known_failures}")
    project.environment |= target.tests.environment

    run = project.run(target.name, "--strict", "--device=cpu", *options)

    if folder := os.environ.get("MLCONFORM_KEEP_REPORTS"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{request.node.callspec.id}.json").write_text(json.dumps(run.report))
    assert run.status == 0, run.stdout + run.stderr
    results = [result for result in run.report["results"] if result["component"] in components]
    assert "not_run" not in {result["outcome"] for result in results}
    assert run.having("hung") >= {
        d for name in components for d in target.components[name].deadlocks
    }
    environments = (process.info["environ"] or {} for process in psutil.process_iter(["environ"]))
    assert not [e for e in environments if e.get("TMPDIR", "").startswith(str(project.temporary))]
    assert_the_findings_page_is_true(run, target, components)


def assert_the_findings_page_is_true(run, target, components):
    verdicts = {each["component"]: each["verdict"] for each in run.report["verdicts"]}
    assert verdicts == {name: verdict(target, name) for name in components}
    # A build's tag, such as +cpu, depends on where the package came from.
    packages = run.report["environment"]["packages"].items()
    versions = {
        name: version.partition("+")[0] for name, version in packages if name != "mlconform"
    }
    assert versions.items() <= target.tests.versions.items()
    # A run accepts an entry without a case while any one case fails; here all that apply must.
    for entry in known_failures(target):
        is_run = any(entry.requirement in specs()[name].requirements for name in components)
        if is_run and entry.covers_python(run.report["environment"]["python"]):
            cases = run.result(entry.requirement)["cases"]
            named = (c for c in cases if entry.case in (None, c["name"], c["name"].split("/")[0]))
            outcomes = {case["outcome"] for case in named}
            assert outcomes & {"failed", "hung", "crashed"}, entry
            assert "passed" not in outcomes, entry
