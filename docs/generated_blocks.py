"""Fill the tables that a page marks with `<!-- generated: NAME -->` and `<!-- /generated -->`."""

import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import replay_tables
from findings_page import PAGE, broken, real_targets
from mlconform.core.errors import UsageError, unknown
from mlconform.core.spec import Level, specs

DOCS = Path(__file__).parent
END = "<!-- /generated -->"
_START = re.compile(r"^(<!--\s*generated:(.*?)-->[ \t]*)$", re.M)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", r"\|") for c in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def _link(text: str, destination: Path, page: Path, anchor: str = "") -> str:
    return f"[{text}]({os.path.relpath(destination, page.parent)}{anchor})"


def _contracts(page: Path) -> str:
    rows = []
    for name, spec in specs().items():
        requirements = DOCS / "spec" / f"{name}.md"
        guide = next(DOCS.rglob(f"{name}-contract.md"), requirements)
        targets = (f"`{target.name}`" for target in real_targets() if name in target.components)
        count = _link(str(len(spec.requirements)), requirements, page)
        rows.append([_link(f"`{name}`", guide, page), count, ", ".join(targets)])
    return _table(["Contract", "Requirements", "Real targets"], rows)


def _found(page: Path) -> str:
    rows = []
    for target in real_targets():
        levels = [requirement.level for requirement in broken(target)]
        versions = (f"{name} {version}" for name, version in target.tests.versions.items())
        rows.append(
            [
                _link(f"`{target.name}`", PAGE, page, f"#{target.name.lower()}"),
                next(versions, "the standard library"),
                ", ".join(target.components),
                *(str(levels.count(level)) for level in Level),
            ]
        )
    counts = (f"Broken {level}s" for level in Level)
    return _table(["Target", "Version", "Contracts", *counts], rows)


def _targets(component: str) -> str:
    parts = {t.name: t.components[component] for t in real_targets() if component in t.components}
    columns = list(dict.fromkeys(title for part in parts.values() for title in part.details))
    rows = (
        [f"`{name}`", part.description, *(part.details.get(title, "") for title in columns)]
        for name, part in parts.items()
    )
    return _table(["Target", "What", *columns], rows)


def _block(name: str, page: Path) -> str:
    match name.split():
        case ["contracts"]:
            return _contracts(page)
        case ["found"]:
            return _found(page)
        case ["targets", component] if component in specs():
            return _targets(component)
        case ["replay", "headline"]:
            return textwrap.fill(replay_tables.headline(), 100)
        case ["replay", part] if part == "rounds" or part.isdecimal():
            header, *rows = (
                replay_tables.faults(int(part)) if part.isdecimal() else replay_tables.rounds()
            )
            return _table(header, rows)
    names = ["contracts", "found", "replay headline", "replay rounds", "replay 1"]
    names += (f"targets {component}" for component in specs())
    raise UsageError(f"In {page}: {unknown('block', name.strip(), names)}")


def filled(page: Path) -> str:
    """The page's text, with each block up to date."""
    text, *parts = _START.split(page.read_text(encoding="utf-8"))
    for marker, name, following in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        _, end, rest = following.partition(END)
        if not end:
            raise UsageError(f"In {page}: {marker} has no {END} after it. Add that line.")
        # A table ends at a blank line.
        text += f"{marker}\n\n{_block(name, page)}\n\n{END}{rest}"
    return text
