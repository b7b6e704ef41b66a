"""Check a target against the contracts."""

import argparse
import contextlib
import io
import signal
from collections.abc import Iterator, Sequence

from mlconform.earlier_reports import remove_earlier_reports
from mlconform.errors import UsageError
from mlconform.report.model import ExitStatus
from mlconform.report.terminal import render
from mlconform.report.views import VIEWS
from mlconform.settings import OPTIONS, TARGET_HELP, parse_settings
from mlconform.spec import CONTRACTS_FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="TARGET", help=TARGET_HELP)
    for name, arguments in OPTIONS.items():
        parser.add_argument(f"--{name}", dest=name, **arguments)
    parser.add_argument(
        "-n", dest="workers", default="0", metavar="N", help="run in N processes, or `auto`"
    )


def remove_reports_named_in(words: Sequence[str]) -> None:
    """Before the words are checked, since a wrong call must not leave an earlier report either."""
    if {"-h", "--help"}.isdisjoint(words):
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for view in VIEWS:
            parser.add_argument(f"--{view}", nargs="?")
        remove_earlier_reports(vars(parser.parse_known_args(words)[0]).get)


def execute(options: argparse.Namespace) -> int:
    # Imported late to keep --help and the other commands quick.
    from rich.console import Console
    from rich.text import Text

    from mlconform.cli.watcher import Watcher
    from mlconform.plugin.own_pytest import run_own_pytest

    settings = parse_settings(vars(options).get)
    arguments = ["-p", "mlconform.plugin", *_pytest_options(options), str(CONTRACTS_FOLDER)]
    # As for Ctrl-C: end the runners, and report what is known so far.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Watcher(settings.target) as watcher, contextlib.redirect_stdout(io.StringIO()) as output:
        status = run_own_pytest(arguments, [watcher])

    if isinstance(watcher.report, str):
        raise UsageError(watcher.report)
    if watcher.report is None:
        if watcher.interrupted:
            raise KeyboardInterrupt
        raise UsageError(f"The suite broke. Please report this:\n{output.getvalue()}")
    console = Console(soft_wrap=True)
    for line in render(watcher.report):
        console.print(Text(line.text, style=line.colour or ""))
    return min(status, ExitStatus.NO_ANSWER.value)


def _pytest_options(options: argparse.Namespace) -> Iterator[str]:
    for name in ("target", *OPTIONS):
        given = getattr(options, name)
        if given is True:
            yield f"--mlconform-{name}"
        elif given:
            values = given if isinstance(given, list) else [given]
            yield from (f"--mlconform-{name}={value}" for value in values)
    if options.workers != "auto" and not options.workers.isdecimal():
        raise UsageError(f"-n is {options.workers!r}. Give a number of processes, or `auto`.")
    if options.workers != "0":
        yield from ("-p", "xdist.plugin", f"--numprocesses={options.workers}")
