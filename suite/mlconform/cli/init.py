"""Write the skeleton of an adapter, which says what to fill in."""

import argparse
import shlex

from mlconform.core.contracts import contracts
from mlconform.core.errors import UsageError
from mlconform.core.output_files import typed_path
from mlconform.core.spec import find_component


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("component", metavar="COMPONENT", help="a contract, such as ema or trainer")
    parser.add_argument("--output", metavar="FILE", help="a new file (default: standard output)")


def execute(options: argparse.Namespace) -> int:
    spec = find_component(options.component)
    path = contracts()[spec.component].folder / "skeleton.py"
    if not path.exists():
        raise UsageError(f"The contract {spec.component!r} has no skeleton of an adapter.")
    skeleton = path.read_text(encoding="utf-8")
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
