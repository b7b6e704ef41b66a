"""The replay counts only what a row describes, and its rows and results belong together."""

import json
from dataclasses import replace

import pytest

from mlconform.core.checks import cases_of
from mlconform.core.outcome import Outcome
from mlconform.core.spec import Level, find_requirement
from mlconform.core.targets import target_folders
from mlconform.report.model import CaseResult, Environment, Report, Result
from replay.rows import RESULTS, catches, read_rows

WRONG = Outcome.FAILED, "got 1, expected 2"
PASSED = Outcome.PASSED, ""


def report(case, outcome, message):
    cases = (CaseResult(case, outcome, message, None),)
    result = Result("TRN-07", "trainer", Level.MUST, "cpu", outcome, False, message, "", cases)
    return Report("mine", Environment("3.11", "linux", {}), (result,), (), (), ())


@pytest.mark.parametrize(
    ("case", "bad", "fixed", "is_caught"),
    [
        ("sgd", WRONG, PASSED, True),
        ("sgd/part", WRONG, PASSED, True),
        ("sgd", (Outcome.HUNG, "no answer"), PASSED, True),
        ("adam", WRONG, PASSED, False),
        ("sgd", WRONG, WRONG, False),
        ("sgd", PASSED, WRONG, False),
        ("sgd", WRONG, (Outcome.UNSUPPORTED, ""), False),
        ("sgd", (Outcome.ERROR, "the adapter broke"), PASSED, False),
        ("sgd", (Outcome.FAILED, "train() raised:\nTypeError: no such option"), PASSED, False),
    ],
)
def test_what_counts_as_caught(case, bad, fixed, is_caught):
    row = replace(read_rows()[0], cases=["TRN-07 sgd"])

    found = catches(row, report(case, *bad), report(case, *fixed))

    assert found == ({f"TRN-07 {case}": bad[1]} if is_caught else {})


@pytest.mark.parametrize("row", read_rows(), ids=lambda row: row.report)
def test_a_row_names_cases_of_its_target_and_has_a_result(row):
    target, result = target_folders()[row.target], json.loads(RESULTS.read_text())[row.report]

    assert row.package in target.tests.versions
    for name, case in map(str.split, row.cases):
        assert (requirement := find_requirement(name)).component in target.components
        assert case.partition("/")[0] in {each.name for each in cases_of(requirement)}
    assert all(row.is_described_by(*name.split()) for name in result.get("cases", ()))
    assert result["outcome"] == "caught" or row.note or result["reason"]
