"""The command that shows a failure again."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from mlconform.core.outcome import CaseKey
from mlconform.core.settings import DEFAULT_TIMEOUT, Settings
from mlconform.report.terminal import is_plain


def rerun_command(settings: Settings, key: CaseKey) -> str:
    target = f"./{settings.target}" if settings.target.startswith("-") else settings.target
    words = ["mlconform", *(["audit"] if settings.command else ["run", target])]
    words += ["--requirement", key.requirement]
    if key.device != "cpu":
        words += ["--device", key.device]
    if settings.thorough:
        words.append("--thorough")
    if settings.no_fork:
        words.append("--no-fork")
    if settings.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{settings.timeout:g}"]
    return " ".join(
        map(_quoted, [*words, *(_of_the_command(settings) if settings.command else ())])
    )


def _of_the_command(settings: Settings) -> Iterator[str]:
    if settings.steps:
        yield from ("--steps", str(settings.steps))
    if settings.resume_args:
        yield from ("--resume-args", shlex.join(settings.resume_args))
    for path in settings.writable:
        yield from ("--writable", str(path))
    if settings.unconfined:
        yield "--unconfined"
    # pyproject.toml has its own command, which runs in that file's folder.
    if settings.folder == Path.cwd():
        yield from ("--", *settings.command)


def _quoted(word: str) -> str:
    """For any POSIX shell, and only in characters that every report shows as they are."""
    if all(map(is_plain, word)):
        return shlex.quote(word)
    escaped = (
        c if is_plain(c) and c not in "%\\'" else "".join(f"\\{b:03o}" for b in os.fsencode(c))
        for c in word
    )
    return f"\"$(printf '{''.join(escaped)}')\""
