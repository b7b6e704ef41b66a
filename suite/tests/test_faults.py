"""Every case of every requirement can fail, by its own assertion."""

import pytest

from faults import all_faults
from faults.ema import SCHEDULES, PerTensor
from mlconform.checking.declare import cases_of
from mlconform.spec import specs

FAULTS = all_faults()
REQUIREMENTS = [each for spec in specs().values() for each in spec.requirements.values()]


@pytest.mark.parametrize("requirement", REQUIREMENTS, ids=lambda requirement: requirement.id)
def test_every_case_has_a_fault(requirement):
    cases = {case.name for case in cases_of(requirement)}
    caught = {
        case for fault in FAULTS if fault.requirement == requirement.id for case in fault.cases
    }
    assert cases
    assert caught == cases


@pytest.mark.parametrize("fault", [f for f in FAULTS if f.hangs], ids=lambda fault: fault.name)
def test_fault_hangs(project, fault):
    target = f"{fault.adapter.__module__}:{fault.adapter.__name__}"
    chosen = " or ".join(f"{fault.requirement}-{case}-" for case in fault.cases)

    run = project.pytest_contracts(target, "--mlconform-timeout=5", f"-k={chosen}")

    cases = run.result(fault.requirement)["cases"]
    assert {case["name"] for case in cases if case["outcome"] == "hung"} == fault.cases


@pytest.mark.parametrize("fault", [f for f in FAULTS if not f.hangs], ids=lambda fault: fault.name)
def test_fault_is_caught(check, fault):
    # In this process the time limit only sets how long a stall is waited for.
    seconds = 16 if fault.adapter.component == "collector" else 40
    options = ["strict", f"timeout={seconds}", f"requirement={fault.requirement}"]
    run = check(fault.adapter, *(f"--mlconform-{option}" for option in options))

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


def test_repeating_an_empty_epoch_is_a_hang(project):
    target = "faults.trainer.data:RepeatsNothingForEver"

    run = project.pytest_contracts(target, "--mlconform-timeout=5", "-k=TRN-31-training")

    assert run.result("TRN-31")["outcome"] == "hung"


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_base_of_the_faults_is_sound(check, schedule):
    adapter = type("Sound", (SCHEDULES[schedule],), {"averager": PerTensor})

    run = check(adapter, "--mlconform-strict")

    assert run.status == 0
    assert len(run.having("passed")) == 32
