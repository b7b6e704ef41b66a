"""Write the manual's generated parts, from the specs and the targets' folders: tox -e generate"""

import sys
from collections.abc import Iterator
from pathlib import Path

from findings_page import PAGE, findings_page
from generated_blocks import filled
from mlconform.core.checks import cases_of
from mlconform.core.errors import UsageError
from mlconform.core.spec import Requirement, Spec, specs

FOLDER = Path(__file__).with_name("spec")


def _requirement(requirement: Requirement) -> Iterator[str]:
    yield f"## {requirement.id}"
    yield f"**{requirement.level}.** {requirement.statement}"
    facts = {
        "Why": requirement.why,
        "Likely causes": " ".join(map(str, requirement.causes)),
        "Needs": ", ".join(f"`{name}`" for name in requirement.needs),
        "Cases": ", ".join(
            f"`{case.name}`" + (f" (with {', '.join(case.needs)})" if case.needs else "")
            for case in cases_of(requirement)
        ),
    }
    yield "\n".join(f"- {label}: {text}" for label, text in facts.items() if text)


def _page(spec: Spec) -> Iterator[str]:
    yield "<!-- docs/generate.py writes this page from spec.toml. -->"
    yield f"# The requirements of `{spec.component}`, version {spec.version}"
    yield f"[The contract](../{spec.component}-contract.md) says how they are checked."
    rows = (f"| `{name}` | {meaning} |" for name, meaning in spec.capabilities.items())
    yield "\n".join(["| Capability | Declared where |", "|---|---|", *rows])
    for requirement in spec.requirements.values():
        yield from _requirement(requirement)


def pages() -> dict[Path, str]:
    return {
        FOLDER / f"{name}.md": "\n\n".join(_page(spec)) + "\n" for name, spec in specs().items()
    }


def outdated() -> dict[Path, str]:
    """The text that is due, for each page that has another."""
    docs = FOLDER.parent
    written = (*docs.parent.glob("*.md"), *docs.rglob("*.md"))
    due = {page: filled(page) for page in written} | pages() | {PAGE: findings_page()}
    return {
        page: text
        for page, text in due.items()
        if not page.exists() or page.read_text(encoding="utf-8") != text
    }


if __name__ == "__main__":
    try:
        changes = outdated()
    except UsageError as error:
        sys.exit(str(error))
    FOLDER.mkdir(exist_ok=True)
    for path, text in changes.items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}")
