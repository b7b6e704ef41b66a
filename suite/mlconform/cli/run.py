"""Check a target against the contracts."""

import argparse
import contextlib
import signal
from collections.abc import Sequence
from concurrent.futures import as_completed

from mlconform.core.earlier_reports import remove_earlier_reports
from mlconform.core.outcome import CaseKey, CaseRun
from mlconform.core.settings import OPTIONS, REPORT_FORMATS, TARGET_HELP, Settings, parse_settings
from mlconform.core.spec import specs
from mlconform.report.conclusion import conclude
from mlconform.report.durations import describe_durations
from mlconform.report.terminal import render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", nargs="?", metavar="TARGET", help=TARGET_HELP)
    add_options(parser, for_a_command=False)


def add_options(parser: argparse.ArgumentParser, *, for_a_command: bool) -> None:
    for name, option in sorted(OPTIONS.items(), key=lambda each: not each[1].is_for_a_command):
        if name != "command" and (for_a_command or not option.is_for_a_command):
            flags = ["-n", f"--{name}"] if name == "workers" else [f"--{name}"]
            parser.add_argument(*flags, dest=name, **option.argparse_arguments())


def remove_reports_named_in(words: Sequence[str]) -> None:
    """Before the words are checked, since a wrong call must not leave an earlier report either."""
    if {"-h", "--help"}.isdisjoint(words):
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        for name in REPORT_FORMATS:
            parser.add_argument(f"--{name}", nargs="?")
        remove_earlier_reports(vars(parser.parse_known_args(words)[0]).get)


def execute(options: argparse.Namespace) -> int:
    return check(parse_settings(vars(options).get))


def check(settings: Settings) -> int:
    # Imported late to keep --help and the other commands quick.
    from rich.console import Console
    from rich.text import Text

    from mlconform.cli.progress import ProgressDisplay
    from mlconform.execution.loading import AdapterSource
    from mlconform.execution.run import Run

    source = AdapterSource.of(settings, settings.components or tuple(specs()))
    # As for Ctrl-C: end the runners, and report what is known so far.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results: dict[CaseKey, CaseRun] = {}
    with (
        ProgressDisplay(settings.target) as progress,
        contextlib.closing(Run(settings, source)) as run,
    ):
        plan = run.plan(settings.selects)
        with contextlib.suppress(KeyboardInterrupt):
            keys = {future: key for key, future in run.queue(plan.to_run).items()}
            progress.begin(len(keys))
            for future in as_completed(keys):
                result = results[keys[future]] = future.result()
                progress.advance(keys[future], result.finding.outcome)

    findings = {key: result.finding for key, result in results.items()}
    report = conclude(settings, plan, findings, ended_early=len(results) < len(plan.to_run))
    lines = list(render(report, requirements=settings.requirements))
    if settings.durations is not None:
        seconds = {key: result.seconds for key, result in results.items()}
        lines += describe_durations(seconds, settings.durations, run.why_no_fork)
    console = Console(soft_wrap=True)
    for line in lines:
        console.print(Text(line.text, style=line.colour or ""))
    return report.exit_status
