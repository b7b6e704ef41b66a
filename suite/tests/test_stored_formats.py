"""What a release wrote opens whole. The files in `stored` are never written again."""

import json
import shutil
from pathlib import Path

from mlconform.core.known_failures import read_known_failures
from mlconform.report.json_view import as_json, read_json
from toys.hostile import Diverges
from toys.sound import Full

FORMAT_1 = Path(__file__).parent / "stored/format-1"


class Mine(Full):
    average_class = Diverges


def test_a_report_of_format_1_loses_nothing():
    report = read_json(str(FORMAT_1 / "report.json"))

    assert [result.requirement for result in report.troubles] == ["EMA-02"]
    stored = json.loads((FORMAT_1 / "report.json").read_text())
    for case in (case for result in stored["results"] for case in result["cases"]):
        case["known_kind"] = None
        case["trajectory"] = case["trajectory"] and case["trajectory"] | {"unit": "update"}
    assert json.loads(as_json(report)) == stored


def test_known_failures_of_format_1_still_cover_their_cases(check):
    path = FORMAT_1 / "known.toml"

    run = check(Mine, "-k", "EMA-02", f"--mlconform-known-failures={path}")

    assert [(e.requirement, e.case) for e in read_known_failures(path)] == [
        ("EMA-02", "first-update")
    ]
    assert (run.status, run.result("EMA-02")["known"]) == (0, True)


def test_the_commands_take_both(project):
    shutil.copytree(FORMAT_1, project.folder / "old")

    compared = project.mlconform("compare", "old/report.json", "--html=scoreboard.html")
    updated = project.mlconform("baseline", "old/report.json", "--output=old/known.toml")

    assert (compared.status, updated.status) == (0, 0)
    assert "EMA-02 MUST" in compared.stdout
    assert (project.folder / "old/known.toml").read_text() == (FORMAT_1 / "known.toml").read_text()
