"""The report as lines for a terminal. No line is ever read as markup."""

import textwrap
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from mlconform.core.outcome import PART_OF, Outcome
from mlconform.core.spec import Level, Requirement, find_requirement, specs
from mlconform.report.model import CaseResult, Conformance, Report, Result, Verdict, need_names

_VERDICT_COLOURS = {
    Conformance.CONFORMANT: "green",
    Conformance.INCOMPLETE: "yellow",
    Conformance.NOT_CONFORMANT: "red",
}


_LONGEST_REASON = 300


class Line(NamedTuple):
    text: str = ""
    colour: str | None = None


def printable(text: str) -> str:
    """Show control characters, so that an exception's text cannot drive the terminal."""
    return "".join(c if is_plain(c) or c in "\n\t" else ascii(c)[1:-1] for c in text)


def is_plain(character: str) -> bool:
    """Spaces of any width are, and so are the joiners that Persian and emoji are written with."""
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in "\u200c\u200d"


def likely_causes(requirement: Requirement, cases: Sequence[CaseResult]) -> list[str]:
    wrong = {case.name.partition(PART_OF)[0] for case in cases if case.is_wrong_result}
    return [cause.text for cause in requirement.causes if cause.explains(wrong)]


def describe_failure(
    requirement_id: str, cases: Sequence[CaseResult], rerun: str, *, name_cases: bool
) -> list[str]:
    """A heading, what each case saw, where to look, and how to see it again."""
    requirement = find_requirement(requirement_id)
    names_by_message: dict[str, list[str]] = defaultdict(list)
    for case in cases:
        kind = "" if case.outcome is Outcome.FAILED else f"{case.outcome.upper()}: "
        names_by_message[kind + case.message].append(case.name)
    body = [
        f"[{', '.join(names)}] {message}" if name_cases else message
        for message, names in names_by_message.items()
    ]
    body += [f"Likely cause: {cause}" for cause in likely_causes(requirement, cases)]
    body.append(f"Rerun: {rerun}")
    heading = f"{requirement.id} {requirement.level}  {requirement.statement}"
    return [heading, *(textwrap.indent(printable(text), "  ") for text in body)]


def render(
    report: Report, *, details: bool = True, requirements: Collection[str] = ()
) -> Iterator[Line]:
    """Without `details`, a failure takes one line: pytest has printed the rest.

    With `requirements`, it tells of those alone, and gives their outcomes in place of verdicts.
    """
    for line in _lines(report, details, requirements):
        yield line._replace(text=printable(line.text))


def describe_result(result: Result) -> list[str]:
    """All of its failures and errors, the known ones too. Empty if it has none."""
    if not (cases := [case for case in result.cases if case.is_trouble]):
        return []
    lines = describe_failure(
        result.requirement, cases, result.rerun, name_cases=need_names(result.cases)
    )
    reasons = dict.fromkeys(case.excuse for case in cases if case.excuse)
    return [*lines, *(printable(f"  Known failure: {reason}") for reason in reasons)]


def describe_parts_left_out(results: Sequence[Result]) -> list[str]:
    """A line each. An exception's own text comes after its stack."""
    return [
        printable(f"{result.requirement} [{part.name}] ({result.device}): {_ends(part.message)}")
        for result in results
        for part in result.parts_left_out
    ]


def _ends(message: str) -> str:
    lines = message.splitlines()
    return textwrap.shorten(" ".join(lines[:1] + lines[1:][-1:]), _LONGEST_REASON)


def describe_environment(report: Report) -> str:
    packages = report.environment.packages.items()
    versions = "".join(f"{name} {version or '(no version)'}, " for name, version in packages)
    return f"{versions}Python {report.environment.python}"


def _lines(report: Report, details: bool, requirements: Collection[str]) -> Iterator[Line]:
    results = [r for r in report.results if not requirements or r.requirement in requirements]
    yield Line(f"Target {report.target} ({describe_environment(report)})")
    yield Line()
    for result in sorted(results, key=lambda result: result.level is not Level.MUST):
        yield from _failure(result, details)
    yield from _known(results)
    yield from _skipped(results)
    if left_out := describe_parts_left_out(results):
        yield from (Line("Not checked:"), *(Line(f"  {text}") for text in left_out), Line())
    if requirements:
        for result in results:
            colour = "green" if result.outcome is Outcome.PASSED else None
            yield Line(f"{result.requirement} on {result.device}: {result.outcome}", colour)
    else:
        for verdict in report.verdicts:
            yield from _verdict(verdict, results)
        for absent in report.devices_not_run:
            yield Line(f"{absent.component} on {absent.device}: not run ({absent.reason})")
    if report.problems:
        yield Line()
    for problem in report.problems:
        yield Line(problem.message, "red")


def _failure(result: Result, details: bool) -> Iterator[Line]:
    cases = [
        case
        for case in result.cases
        if case.outcome is Outcome.ERROR or (case.outcome.broke and not case.known_reason)
    ]
    if not cases:
        return
    heading, *body = describe_failure(
        result.requirement, cases, result.rerun, name_cases=need_names(result.cases)
    )
    where = "" if result.device == "cpu" else f" (on {result.device})"
    yield Line(heading + where, "red" if result.level is Level.MUST else "yellow")
    # pytest prints nothing of a SHOULD that does not fail the run.
    if details or result.level is Level.SHOULD:
        yield from map(Line, body)
    yield Line()


def _known(results: Sequence[Result]) -> Iterator[Line]:
    lines = []
    for result in results:
        for reason in dict.fromkeys(c.excuse for c in result.cases if c.excuse):
            lines.append(Line(f"  {result.requirement} {result.level} ({result.device}): {reason}"))
    if lines:
        yield from (Line("Known failures:"), *lines, Line())


def _skipped(results: Sequence[Result]) -> Iterator[Line]:
    for outcome, heading in ((Outcome.UNSUPPORTED, "Unsupported:"), (Outcome.NOT_RUN, "Not run:")):
        by_reason: dict[str, list[str]] = defaultdict(list)
        for result in results:
            if result.outcome is outcome and result.requirement not in by_reason[result.message]:
                by_reason[result.message].append(result.requirement)
        if by_reason:
            yield Line(heading)
            for reason, names in by_reason.items():
                listed = ", ".join(names) if len(names) <= 8 else f"{len(names)} requirements"
                yield Line(f"  {listed}: {reason}")
            yield Line()


def tally(verdict: Verdict, results: Sequence[Result]) -> str:
    counts = Counter(
        result.outcome
        for result in results
        if (result.component, result.device) == (verdict.component, verdict.device)
    )
    parts = [
        f"{counts[outcome]} {outcome}"
        for outcome in Outcome
        if counts[outcome] and outcome is not Outcome.UNSUPPORTED
    ]
    return ", ".join([*parts, f"{verdict.not_applicable} did not apply"])


def _verdict(verdict: Verdict, results: Sequence[Result]) -> Iterator[Line]:
    yield Line(
        f"{verdict.component} on {verdict.device}: {verdict.verdict} ({tally(verdict, results)})",
        _VERDICT_COLOURS[verdict.verdict],
    )
    if specs()[verdict.component].capabilities:
        yield Line(f"  Capabilities covered: {', '.join(verdict.capabilities) or 'none'}")
