"""The figures and tables of docs/replay.md, from the benchmark's rows and its last results."""

import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlconform.core.spec import find_requirement

FOLDER = Path(__file__).parents[1] / "suite/benchmarks/replay"


def _rows(round_number: int | None = None) -> list[dict[str, Any]]:
    results = json.loads((FOLDER / "results.json").read_text(encoding="utf-8"))
    rows = tomllib.loads((FOLDER / "rows.toml").read_text(encoding="utf-8"))["row"]
    return [
        row | {"result": results.get(row["report"], {"outcome": "not run"})}
        for row in rows
        if round_number in (None, row["round"])
    ]


def _counts(round_number: int | None = None) -> tuple[int, int, int]:
    rows = _rows(round_number)
    caught = sum(row["result"]["outcome"] == "caught" for row in rows)
    return len(rows), sum(row["first_sight"] for row in rows), caught


def headline() -> str:
    faults, at_first, caught = _counts()
    return (
        f"Of {faults} silent faults and hangs that popular frameworks really released, the suite "
        f"**catches {caught}**: a check fails on the faulty release, and passes on the fixed one. "
        f"It caught **{at_first} at first sight**, before anything was changed for them."
    )


def rounds() -> Iterator[list[str]]:
    yield ["Round", "Faults", "Caught at first sight", "Caught now"]
    for number in sorted({row["round"] for row in _rows()}):
        yield [str(each) for each in (number, *_counts(number))]


def _link_to(report: str) -> str:
    address = report.replace("#", "/issues/").replace("@", "/commit/")
    return f"[{report.partition('/')[2]}](https://github.com/{address})"


def _outcome(result: dict[str, Any]) -> str:
    if result["outcome"] != "caught":
        return f"**{result['outcome']}** {result.get('reason', '')}"
    name, case = result["cases"][0].split()
    return f"[{name}](spec/{find_requirement(name).component}.md#{name.lower()}) `{case}`"


def faults(round_number: int) -> Iterator[list[str]]:
    yield ["Report", "Fault", "Bad, fixed", "Caught by", "At first sight"]
    for row in _rows(round_number):
        fault = f"{row['fault']} {row.get('note', '')}"
        releases = f"`{row['target']}` {row['bad']}, {row['fixed']}"
        first = "yes" if row["first_sight"] else "no"
        yield [_link_to(row["report"]), fault, releases, _outcome(row["result"]), first]
