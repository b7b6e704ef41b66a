"""Show a requirement, why it matters, and the likely causes of breaking it."""

import argparse
import textwrap

from mlconform.core.checks import cases_of
from mlconform.core.spec import find_requirement, specs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("requirement", metavar="ID", help="a requirement's ID, as in a report")


def execute(options: argparse.Namespace) -> int:
    requirement = find_requirement(options.requirement)
    capabilities = specs()[requirement.component].capabilities
    cases = [
        f"{case.name} (needs {', '.join(case.needs)})" if case.needs else case.name
        for case in cases_of(requirement)
    ]
    sections = {
        "Why it matters": [requirement.why],
        "Likely causes": list(map(str, requirement.causes)),
        "Needs": [f"{name}: {capabilities[name]}" for name in requirement.needs],
        "Cases": [", ".join(cases)],
    }
    print(f"{requirement.id} {requirement.level}  {requirement.statement}")
    for heading, paragraphs in sections.items():
        if paragraphs:
            print(f"\n{heading}")
        for text in paragraphs:
            print(textwrap.fill(text, 96, initial_indent="  - ", subsequent_indent="    "))
    return 0
