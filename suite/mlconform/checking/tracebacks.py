"""Tracebacks and stacks, cut down to the frames that the user can act on."""

import importlib.util
import re
import traceback
from pathlib import Path
from types import FrameType

_PACKAGE_FOLDER = str(Path(__file__).parents[1])
_MACHINERY = re.compile(r"^<frozen |/(_pytest|pluggy|hypothesis|importlib)/|/contextlib\.py$")
_MOST_FRAMES = 6
_MOST_STACK_FRAMES = 12
_MOST_THREADS = 5
_MOST_MESSAGE_CHARACTERS = 4000


def _is_ours(filename: str) -> bool:
    return filename.startswith(f"{_PACKAGE_FOLDER}/") or bool(_MACHINERY.search(filename))


def _lines(stack: traceback.StackSummary) -> list[str]:
    frames = [frame for frame in stack if not _is_ours(frame.filename)]
    return [
        f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}"
        for frame in frames[-_MOST_FRAMES:]
    ]


def describe_frames(innermost: FrameType | None) -> list[str]:
    return _lines(traceback.extract_stack(innermost))


def describe_exception(error: BaseException) -> str:
    lines = _lines(traceback.extract_tb(error.__traceback__))
    message = "".join(traceback.format_exception_only(error)).rstrip()
    if len(message) > _MOST_MESSAGE_CHARACTERS:
        # TensorFlow names the cause last, after a stack.
        half = _MOST_MESSAGE_CHARACTERS // 2
        message = f"{message[:half]}... ({len(message)} characters in all) ...{message[-half:]}"
    return "\n".join([*lines, message])


def describe_stack(dump: str) -> str:
    """Filter what `faulthandler` wrote: a block per thread, innermost frame first, main last."""
    stacks: dict[tuple[str, ...], str] = {}
    for block in dump.partition("Extension modules")[0].strip().split("\n\n"):
        frames = ((line, re.match(r'\s+File "(.*)", line', line)) for line in block.splitlines())
        lines = [line for line, frame in frames if not (frame and _is_ours(frame[1]))]
        # Once each, or a pool's idle threads would crowd out the one that is stuck.
        stack = (block.partition(" ")[0], *lines[1:])
        stacks.pop(stack, None)
        stacks[stack] = "\n".join(lines[: 1 + _MOST_STACK_FRAMES])
    threads = list(stacks.values())
    # The thread that crashed is "current", wherever it stands.
    last = len(threads) - _MOST_THREADS
    return "\n".join(t for i, t in enumerate(threads) if i >= last or t.startswith("Current"))


def missing_package(error: BaseException) -> str | None:
    """The package whose absence `error` reports. One that lacks a submodule is broken instead."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return None
    package = error.name.partition(".")[0]
    return package if package == error.name or not importlib.util.find_spec(package) else None
