"""The `mlconform` command."""

import argparse
import contextlib
import sys
import traceback
from collections.abc import Sequence

from mlconform import __version__
from mlconform.cli import audit, baseline, compare, explain, init, list_targets, run
from mlconform.core.errors import UsageError
from mlconform.report.model import ExitStatus
from mlconform.report.terminal import printable

_COMMANDS = {
    "run": run,
    "audit": audit,
    "list": list_targets,
    "explain": explain,
    "init": init,
    "baseline": baseline,
    "compare": compare,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mlconform", description="Check ML training infrastructure against written contracts."
    )
    parser.add_argument("--version", action="version", version=f"mlconform {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        # Without abbreviations, a later option cannot break a command line that works today.
        module.add_arguments(
            commands.add_parser(
                name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
            )
        )
    words = list(sys.argv[1:] if arguments is None else arguments)
    ours = words[: words.index("--")] if words[:1] == ["audit"] and "--" in words else words
    if words[:1] in (["run"], ["audit"]):
        run.remove_reports_named_in(ours[1:])
    options = parser.parse_args(audit.prepared(ours) if words[:1] == ["audit"] else words)
    if words[:1] == ["audit"]:
        options.words = words[len(ours) + 1 :]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(_COMMANDS[options.subcommand].execute(options))
        sys.stdout.flush()
        return status
    except (UsageError, OSError) as error:
        print(printable(f"mlconform: {error}"), file=sys.stderr)
        if isinstance(error, OSError):
            # Python would try the unwritten output again on exit, and change the status.
            with contextlib.suppress(OSError):
                sys.stdout.close()
    except KeyboardInterrupt:
        print("mlconform: Interrupted.", file=sys.stderr)
    except Exception:  # Python's own status would be 1, which says that a requirement broke.
        trace = printable(traceback.format_exc())
        print(f"mlconform: The suite broke. Please report this:\n{trace}", file=sys.stderr)
    return ExitStatus.NO_ANSWER.value
