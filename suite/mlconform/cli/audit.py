"""Check a training script, unchanged, by running its command."""

import argparse
import shlex

from mlconform.cli import run
from mlconform.core.errors import UsageError
from mlconform.core.settings import parse_settings

_EXAMPLE = "mlconform audit -- python train.py --out {out}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mlconform audit [options] -- COMMAND..."
    run.add_options(parser, for_a_command=True)
    parser.add_argument("stray", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.epilog = f"In COMMAND and ARGS, {{out}} is a new folder for each run: {_EXAMPLE}"


def prepared(words: list[str]) -> list[str]:
    """argparse would take the value in `--resume-args --resume` for an option of ours."""
    if "--resume-args" not in words[:-1]:
        return words
    at = words.index("--resume-args")
    return [*words[:at], f"--resume-args={words[at + 1]}", *prepared(words[at + 2 :])]


def execute(options: argparse.Namespace) -> int:
    if options.stray:
        raise UsageError(f"Put `--` before the command, as in: {_EXAMPLE}")
    settings = parse_settings((vars(options) | {"command": shlex.join(options.words) or None}).get)
    if not settings.command:
        raise UsageError(f"Give the command that trains, as in: {_EXAMPLE}")
    return run.check(settings)
