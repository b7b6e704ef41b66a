"""Write the skeleton of an adapter, which says what to fill in."""

import argparse
import shlex

from mlconform.errors import UsageError
from mlconform.report.files import typed_path
from mlconform.spec import CONTRACTS_FOLDER, find_component, specs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("component", metavar="COMPONENT", help=", ".join(specs()))
    parser.add_argument("--output", metavar="FILE", help="a new file (default: standard output)")


def execute(options: argparse.Namespace) -> int:
    spec = find_component(options.component)
    skeleton = (CONTRACTS_FOLDER / spec.component / "skeleton.py").read_text(encoding="utf-8")
    if options.output is None:
        print(skeleton, end="")
        return 0
    if not options.output.endswith(".py"):
        raise UsageError(f"Cannot write {options.output!r}: an adapter's file ends in .py.")
    try:
        with typed_path(options.output).open("x", encoding="utf-8") as file:
            file.write(skeleton)
    except OSError as error:
        raise UsageError(
            f"Cannot write {options.output!r}: {error.strerror}. Choose another path."
        ) from None
    print(f"Fill it in, then run: mlconform run {shlex.quote(f'{options.output}:MyAdapter')}")
    return 0
