"""From an `input_path` to the files that it names."""

import os
from pathlib import Path

import tensorflow as tf

from mlconform_reference.trainer.errors import ConfigError, DataError


def match_files(input_path: str | list[str], key: str) -> list[str]:
    """Paths and globs, in a list or between commas. Each must match, and no file counts twice."""
    if isinstance(input_path, str):
        input_path = [input_path] if _exists(_expanded(input_path)) else input_path.split(",")
    patterns = [_expanded(entry.strip()) for entry in input_path if entry.strip()]
    if not patterns:
        raise ConfigError(f"{key} is not set. Give a file, a glob or a list of them.")
    files: dict[str, str] = {}
    for pattern in patterns:
        for path in _match(pattern, key):
            files.setdefault(path if "://" in path else os.path.realpath(path), path)
    return list(files.values())


def _expanded(pattern: str) -> str:
    """TensorFlow's glob knows no "~", and matches nothing through "./" or a doubled slash."""
    if not pattern or "://" in pattern:
        return pattern
    return str(Path(os.path.expanduser(pattern)))  # noqa: PTH111 (Path raises for "~unknown")


def _match(pattern: str, key: str) -> list[str]:
    try:
        found = [pattern] if _exists(pattern) else tf.io.gfile.glob(pattern)
    except tf.errors.NotFoundError:
        found = []
    except tf.errors.OpError as error:
        raise DataError(f"Cannot look for {pattern} ({key}): {error.message}") from None
    files = sorted(path for path in found if not tf.io.gfile.isdir(path))
    if not files:
        advice = " It names a folder: add a pattern such as /*.tfrecord." if found else ""
        raise DataError(f"No file matches {pattern} ({key}).{advice}")
    return files


def _exists(path: str) -> bool:
    """A name that is there is meant as it stands, whatever commas and brackets it has."""
    try:
        return bool(tf.io.gfile.exists(path))
    except tf.errors.OpError:
        return False
