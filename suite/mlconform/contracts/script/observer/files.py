"""What the script reads and writes. The kernel stops a forbidden write; this names it."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import resource
import shutil
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .events import Read, Refused, Write
from .patching import wrap
from .recorder import Recorder

_IS_CHECKPOINT = re.compile(r"\.(pth?|ckpt|chkpt|bin|safetensors|pkl|pickle|npz|distcp)\b").search
# For each audit event, the places of a path and of the folder's descriptor among its arguments.
_CHANGES_A_FOLDER = {
    "os.mkdir": (0, 2),
    "os.remove": (0, 1),
    "os.rmdir": (0, 1),
    "os.link": (1, 3),
    "os.symlink": (1, 2),
}
_CHANGES_A_FILE = {"os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr"}


def _absolute(path: Any, folder: int | None = None) -> Path:
    start = os.getcwd() if folder in (None, -1) else f"/proc/self/fd/{folder}"  # noqa: PTH109
    return Path(f"/proc/self/fd/{path}" if isinstance(path, int) else start, _text(path))


def _text(path: Any) -> str:
    return "" if isinstance(path, int) else os.fsdecode(path)


def _entry(path: Path) -> Path:
    """A link itself, and not what it leads to."""
    return path.parent.resolve() / path.name


class Files:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._plan = recorder, recorder.plan
        self._writes = 0, 0
        """A step, and how many writes it has had."""
        self._own = threading.local()

    def observe_torch(self, torch: Any) -> None:
        def save(original: Callable[..., Any], obj: object, f: Any, *rest: Any, **more: Any) -> Any:
            if isinstance(f, (str, bytes, os.PathLike)):
                self._writing(_absolute(f), is_checkpoint=True)
            else:
                with contextlib.suppress(AttributeError, OSError):  # It is in memory.
                    self._note_write(_absolute(f.fileno()).resolve(), is_checkpoint=True)
            return original(obj, f, *rest, **more)

        wrap("save", save, torch.serialization, torch)

    def observe_safetensors(self, module: Any) -> None:
        def save(
            original: Callable[..., Any], data: Any, filename: Any, *rest: Any, **more: Any
        ) -> Any:
            self._writing(_absolute(filename), is_checkpoint=True)
            return original(data, filename, *rest, **more)

        def load(original: Callable[..., Any], filename: Any, *rest: Any, **more: Any) -> Any:
            self._reading(_absolute(filename))
            return original(filename, *rest, **more)

        wrap("serialize_file", save, module)
        wrap("safe_open", load, module)

    def on_audit_event(self, name: str, arguments: tuple[Any, ...]) -> None:
        if not (name == "open" or name.startswith("os.")) or getattr(self._own, "is_busy", False):
            return
        self._own.is_busy = True
        try:
            self._on_call(name, arguments)
        finally:
            self._own.is_busy = False

    def _on_call(self, name: str, arguments: tuple[Any, ...]) -> None:
        if name == "open" and not isinstance(arguments[0], int):
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._writing(_absolute(arguments[0]), truncates=bool(arguments[2] & os.O_TRUNC))
            elif not os.fsdecode(arguments[0]).endswith((".py", ".pyc")):
                self._reading(_absolute(arguments[0]))
        elif name == "os.rename":
            source, path = (_entry(_absolute(arguments[at], arguments[at + 2])) for at in (0, 1))
            self._require_writable(path)
            self._require_writable(source)
            self._note_write(path, source=str(source))
        elif name in _CHANGES_A_FOLDER:
            path = _entry(_absolute(*(arguments[at] for at in _CHANGES_A_FOLDER[name])))
            # Making what is there, or removing what is not, fails by itself.
            if os.path.lexists(path) == (name in ("os.remove", "os.rmdir")):
                self._require_writable(path)
        elif name in _CHANGES_A_FILE and not isinstance(arguments[0], int):
            self._writing(_absolute(arguments[0]), truncates=False)
        elif name in _CHANGES_A_FILE and (path := _absolute(arguments[0]).resolve()).exists():
            self._require_writable(path)

    def _reading(self, path: Path) -> None:
        if self._is_own(path) and self._is_own(path := path.resolve()) and path.is_file():
            self._recorder.record(Read(str(path)))

    def _writing(self, path: Path, *, truncates: bool = True, is_checkpoint: bool = False) -> None:
        link, path = _entry(path), path.resolve()
        if self._is_own(link) and not self._is_writable(path) and path.is_file():
            # It stands for a file of the user's, such as an old log. The run gets its own.
            link.unlink(missing_ok=True)
            path = link if truncates else Path(shutil.copy(path, link))
        self._require_writable(path)
        # tempfile opens a folder, with an opener that makes the file.
        if truncates and not path.is_dir():
            self._note_write(path, is_checkpoint=is_checkpoint)

    def _is_own(self, path: Path) -> bool:
        return f"{path}/".startswith(f"{self._plan.root}/")

    def _is_writable(self, path: Path) -> bool:
        return f"{path}/".startswith(tuple(f"{each.rstrip('/')}/" for each in self._plan.writable))

    def _require_writable(self, path: Path) -> None:
        if not self._is_writable(path):
            self._recorder.record(Refused(str(path)))
            why = "mlconform audit has stopped this write. Write under {out}, or pass --writable"
            raise PermissionError(errno.EACCES, why, str(path))

    def _note_write(
        self, path: Path, *, source: str | None = None, is_checkpoint: bool = False
    ) -> None:
        if not self._is_own(path):
            return
        recorder, (step, count) = self._recorder, self._writes
        self._writes = recorder.step, count + 1 if step == recorder.step else 1
        is_fatal = self._plan.fatal_write == [recorder.rank, *self._writes]
        if is_checkpoint := is_checkpoint or bool(_IS_CHECKPOINT(path.name)):
            recorder.note_save()
        is_in_background = threading.current_thread() is not threading.main_thread()
        recorder.record(Write(str(path), source, is_checkpoint, is_in_background, is_fatal))
        if is_fatal:
            recorder.is_dying = True
            _die_at_the_next_write()


def _die_at_the_next_write() -> None:
    """The kernel then kills the process as SIGKILL would, even inside native code."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Python ignores this signal, and lets only its main thread change that.
    ctypes.CDLL(None).signal(signal.SIGXFSZ, None)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
