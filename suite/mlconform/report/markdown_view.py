"""Reports as Markdown, such as a CI job's summary. No text of a target's is read as markup."""

import re
from collections.abc import Iterable, Iterator, Sequence

from mlconform.report.comparison import Comparison
from mlconform.report.model import Report
from mlconform.report.terminal import (
    describe_environment,
    describe_parts_left_out,
    describe_result,
    printable,
    tally,
)


def _code(text: str) -> str:
    """A code span, in which GitHub makes no link and no mention either."""
    text = printable(text).replace("\n", " ")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _block(lines: Iterable[str]) -> str:
    text = printable("\n".join(lines))
    return f"{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def as_markdown(report: Report) -> str:
    return "\n\n".join(_sections(report)) + "\n"


def _sections(report: Report) -> Iterator[str]:
    yield f"# mlconform: {_code(report.target)}"
    yield _code(describe_environment(report))
    rows = [
        [
            v.component,
            v.device,
            f"**{v.verdict}**",
            tally(v, report.results),
            ", ".join(v.capabilities),
        ]
        for v in report.verdicts
    ]
    rows += (
        [n.component, n.device, "not run", _code(n.reason), ""] for n in report.devices_not_run
    )
    yield _table(["Component", "Device", "Verdict", "Requirements", "Capabilities covered"], rows)
    if report.problems:
        yield _block(problem.message for problem in report.problems)
    for result in report.troubles:
        note = "known failure" if result.known else result.outcome
        yield f"## {result.requirement} {result.level} on {result.device}: {note}"
        yield _block(describe_result(result))
    if left_out := describe_parts_left_out(report.results):
        yield from ("## Not checked", _block(left_out))


def comparison_as_markdown(comparison: Comparison) -> str:
    sections = ["# mlconform: comparison"]
    for title, changes in comparison.changes_by_heading():
        lines = (f"  {line}" for change in changes for line in change.lines())
        sections.append(_block([title, *lines]))
    heading = ["", *map(_code, comparison.labels)]
    rows = [*comparison.verdicts, *(row for row in comparison.rows if row.is_notable)]
    cells = ([_code(row.title), *map(str, row.cells)] for row in rows)
    return "\n\n".join([*sections, _table(heading, cells)]) + "\n"
