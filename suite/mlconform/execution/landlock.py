"""Have the kernel refuse all writes of a command and its descendants, but beneath some paths.

As a script, it takes those paths, `--` and the command, and becomes that command. The rules are
inherited, and need no privileges.
"""

import contextlib
import ctypes
import os
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_FIRST_WHOLE_VERSION = 3
"""Earlier ones do not stop `truncate`."""
_CHANGE_A_FILE = 1 << 1 | 1 << 14
_CHANGE_A_FOLDER = sum(1 << bit for bit in range(4, 14))
"""Removing an entry, making one of each type, and moving one to another folder."""


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def _system_call(number: int, *arguments: int | bytes | None) -> int:
    values = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return _checked(ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(number), *values))


def is_available() -> bool:
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return _system_call(_CREATE_RULESET, None, 0, _ASK_FOR_VERSION) >= _FIRST_WHOLE_VERSION
    return False


def _confine(writable: list[str]) -> None:
    everything = _CHANGE_A_FILE | _CHANGE_A_FOLDER
    rules = _system_call(_CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    for path in filter(os.path.exists, writable):
        rights = everything if os.path.isdir(path) else _CHANGE_A_FILE  # noqa: PTH112
        rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
        _system_call(_ADD_RULE, rules, _PATH_BENEATH, rule, 0)
    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    _checked(ctypes.CDLL(None, use_errno=True).prctl(_NO_NEW_PRIVILEGES, *arguments))
    _system_call(_RESTRICT_SELF, rules, 0)


if __name__ == "__main__":
    end = sys.argv.index("--")
    _confine(sys.argv[1:end])
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
