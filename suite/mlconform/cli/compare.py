"""Set reports side by side, and say what changed between those of one target."""

import argparse
import sys

from mlconform.core.output_files import replace_file, writable
from mlconform.report.comparison import Comparison, compare
from mlconform.report.html_view import comparison_as_html
from mlconform.report.json_view import read_json
from mlconform.report.markdown_view import comparison_as_markdown
from mlconform.report.model import ExitStatus
from mlconform.report.terminal import printable

_VIEWS = {"html": comparison_as_html, "markdown": comparison_as_markdown}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("reports", nargs="+", metavar="REPORT.json", help="the oldest first")
    parser.add_argument("--html", metavar="FILE", help="write the scoreboard")
    parser.add_argument("--markdown", metavar="FILE", help="write the table as Markdown")


def execute(options: argparse.Namespace) -> int:
    reports = list(map(read_json, options.reports))
    comparison = compare(reports, options.reports)
    taken = [(name, "a report that is read") for name in options.reports]
    files = {}
    for view in _VIEWS:
        if (name := getattr(options, view)) is not None:
            files[view] = writable(name, taken)
            taken.append((name, f"the {view} file too"))
    for view, path in files.items():
        replace_file(path, _VIEWS[view](comparison))
    _print(comparison)
    if len({report.target for report in reports}) == len(reports) > 1:
        print("No two reports are of one target, so no change is looked for.", file=sys.stderr)
    is_worse = any(change.is_regression for change in comparison.changes)
    return ExitStatus.BROKEN if is_worse else ExitStatus.OK


def _print(comparison: Comparison) -> None:
    for heading, changes in comparison.changes_by_heading():
        lines = [f"  {line}" for change in changes for line in change.lines()]
        print(*map(printable, [heading + (":" if lines else "."), *lines, ""]), sep="\n")
    rows = [*comparison.verdicts, *(row for row in comparison.rows if row.is_notable)]
    table = [["", *comparison.labels], *([r.title, *map(str, r.cells)] for r in rows)]
    table = [[printable(text) for text in line] for line in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
