"""What each real target is known to break, from its folder, and the page that lists it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlconform.core.known_failures import KnownFailure, read_known_failures
from mlconform.core.spec import Level, Requirement, find_requirement
from mlconform.core.target_folder import TargetFolder
from mlconform.core.targets import target_folders
from mlconform.report.model import Conformance

PAGE = Path(__file__).with_name("findings.md")
INTRODUCTION = """\
<!-- docs/generate.py writes this page from the targets' folders. -->

# Findings

What `mlconform run TARGET` finds in each real framework, on the CPU. Each contract's page says how
its targets are set up. A reproduction is a test that uses only that framework and asserts the
faulty behaviour. `tox -m targets` runs every target and every reproduction, and fails if a run
differs from this page.

Each finding has [a kind](known-failures.md#kinds). The kinds are model-labelled, from each
framework's own documentation and source. Its makers have not confirmed them."""


@dataclass(frozen=True)
class Reproduction:
    path: Path
    title: str


def real_targets() -> list[TargetFolder]:
    return [target for target in target_folders().values() if target.is_real]


def known_failures(target: TargetFolder) -> list[KnownFailure]:
    """The entries that hold on the CPU."""
    entries = read_known_failures(target.known_failures) if target.known_failures.exists() else ()
    return [entry for entry in entries if entry.device in (None, "cpu")]


def broken(target: TargetFolder) -> list[Requirement]:
    """MUSTs first."""
    requirements = {find_requirement(entry.requirement) for entry in known_failures(target)}
    return sorted(requirements, key=lambda each: (each.level is not Level.MUST, each.id))


def verdict(target: TargetFolder, component: str) -> Conformance:
    levels = {each.level for each in broken(target) if each.component == component}
    return Conformance.NOT_CONFORMANT if Level.MUST in levels else Conformance.CONFORMANT


def reproductions(target: TargetFolder) -> dict[str, list[Reproduction]]:
    """By requirement. `test_ema_08_a_weight_moves` reproduces EMA-08."""
    found, own = defaultdict(list), {requirement.id for requirement in broken(target)}
    for name in filter(None, (target.name, target.tests.reproductions_from)):
        for path in sorted(target_folders()[name].reproductions.glob("test_*.py")):
            source = path.read_text(encoding="utf-8")
            for prefix, number, title in re.findall(
                r"^def test_([a-z]+)_(\d+)_(\w+)", source, re.M
            ):
                # A sibling may break more.
                if (requirement := f"{prefix.upper()}-{number}") in own or name == target.name:
                    found[requirement].append(Reproduction(path, title.replace("_", " ")))
    return dict(found)


def _row(target: TargetFolder, requirement: Requirement, tests: list[Reproduction]) -> str:
    entries = [entry for entry in known_failures(target) if entry.requirement == requirement.id]
    reasons = " ".join(dict.fromkeys(" ".join(entry.reason.split()) for entry in entries))
    root = target.path.parents[3]
    cells = [
        f"[{requirement.id}](spec/{requirement.component}.md#{requirement.id.lower()})",
        requirement.level,
        ", ".join(dict.fromkeys(entry.kind for entry in entries if entry.kind)),
        re.sub(r"([|*<\\]|\b_)", r"\\\1", reasons),
        ", ".join(f"[{test.title}](../{test.path.relative_to(root)})" for test in tests),
    ]
    return f"| {' | '.join(cells)} |"


def _section(target: TargetFolder) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in target.tests.versions.items())
    verdicts = "; ".join(f"`{name}` is **{verdict(target, name)}**" for name in target.components)
    yield f"## {target.name}"
    yield f"With {versions or 'the standard library'}: {verdicts}."
    tests = reproductions(target)
    if rows := [_row(target, each, tests.get(each.id, [])) for each in broken(target)]:
        header = ["| Requirement | Level | Kind | Cause | Reproduction |", "|---|---|---|---|---|"]
        yield "\n".join(header + rows)


def findings_page() -> str:
    sections = (part for target in real_targets() for part in _section(target))
    return "\n\n".join([INTRODUCTION, *sections]) + "\n"
