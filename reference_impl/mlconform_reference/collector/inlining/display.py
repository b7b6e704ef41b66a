"""Progress on standard error, and sizes on standard output."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from mlconform_reference.collector.job import Result
from mlconform_reference.collector.rounds import Failure


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def printable(text: str) -> str:
    """A module's name or a compiler's message must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def print_failures(failures: Iterable[Failure]) -> None:
    for failure in failures:
        print(f"{failure.kind.replace('_', ' ')}: {printable(str(failure))}", file=sys.stderr)


def print_sizes(results: Sequence[Result], summary: str) -> None:
    rows = sorted((each.module, each.stat.default, each.cost) for each in results)
    rows.append((summary, sum(row[1] for row in rows), sum(row[2] for row in rows)))
    print(f"{'heuristic':>9} {'policy':>9} {'change':>8}  module")
    for name, heuristic, policy in rows:
        change = f"{policy / heuristic - 1:+.1%}" if heuristic else "-"
        print(f"{heuristic:9.0f} {policy:9.0f} {change:>8}  {printable(name)}", flush=True)
