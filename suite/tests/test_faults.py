"""Every case of every requirement can fail, by its own assertion."""

import inspect

from faults import faults_of
from frameworks import needing
from mlconform.core.checks import cases_of, checks_of
from mlconform.core.spec import specs

# The others' faults are in toys that need no framework.
FRAMEWORKS = {"ema": "torch", "script": "torch", "trainer": "tensorflow"}


def pytest_generate_tests(metafunc):
    """Here and not on import, so that only the faults of the chosen framework are loaded."""
    subjects = {
        "requirement": lambda name: specs()[name].requirements.items(),
        "fault": lambda name: [(f.name, f) for f in faults_of(name) if not f.hangs],
        "hanging": lambda name: [(f.name, f) for f in faults_of(name) if f.hangs],
    }
    for argument in subjects.keys() & metafunc.fixturenames:
        parameters = [
            needing(FRAMEWORKS.get(component, "none"), subject, id=name)
            for component in specs()
            if metafunc.config.getoption("framework") in (FRAMEWORKS.get(component, "none"), None)
            for name, subject in subjects[argument](component)
        ]
        metafunc.parametrize(argument, parameters)


def test_every_case_has_a_fault(requirement):
    cases = {case.name for case in cases_of(requirement)}
    own = (f for f in faults_of(requirement.component) if f.requirement == requirement.id)
    caught = {case for fault in own for case in fault.cases}
    assert cases
    assert caught == cases


def only(fault):
    return "-k=" + " or ".join(f"{fault.requirement}-{case}-" for case in fault.cases)


def test_fault_hangs(project, hanging):
    target = f"{hanging.adapter.__module__}:{hanging.adapter.__name__}"

    run = project.pytest_contracts(target, "--mlconform-timeout=5", only(hanging))

    cases = run.result(hanging.requirement)["cases"]
    assert {c["name"].partition("/")[0] for c in cases if c["outcome"] == "hung"} == hanging.cases


def test_fault_is_caught(check, fault):
    # In this process the time limit only sets how long a stall is waited for.
    seconds = 16 if fault.adapter.component == "collector" else 40
    options = ["strict", f"timeout={seconds}", f"requirement={fault.requirement}"]
    # Collecting the whole contract would take longer than most of these checks.
    checks = (
        c for c in checks_of(fault.adapter.component) if c.requirement.id == fault.requirement
    )
    files = sorted({inspect.getfile(inspect.unwrap(each.function)) for each in checks})
    run = check(fault.adapter, *(f"--mlconform-{o}" for o in options), only(fault), files=files)

    cases = [case for result in run.report["results"] for case in result["cases"]]
    # An exception would only show that the fault is badly written.
    failed = {
        case["name"].partition("/")[0]
        for case in cases
        if case["outcome"] == "failed"
        and (
            "() raised:" not in case["message"]
            or (fault.raises and fault.raises in case["message"])
        )
    }
    assert fault.cases <= failed
    assert run.status == 1


def test_waiting_for_a_dead_worker_is_a_hang(project):
    target = "faults.pipeline.workers:WaitsForADeadWorker"

    run = project.pytest_contracts(target, "--mlconform-timeout=5", "-k=PIPE-13-busy")

    assert run.result("PIPE-13")["outcome"] == "hung"


def test_a_call_that_is_given_up_shows_where_it_was(project):
    target = "faults.trainer.data:RepeatsEmptyEpochs"

    run = project.pytest_contracts(target, "--mlconform-timeout=5", "-k=TRN-31-training")

    assert run.result("TRN-31")["message"].endswith("in train: time.sleep(0.01)")
