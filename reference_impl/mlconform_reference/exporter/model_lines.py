"""The line of the model's code that is running."""

import ast
import functools
import linecache
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import numpy as np
import torch

TORCH = str(Path(torch.__file__).parent) + os.sep
_NUMPY = str(Path(np.__file__).parent) + os.sep


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def short(self) -> str:
        """For an artifact, which should hold no path of the machine that wrote it."""
        return f"{Path(self.file).name}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(*self).strip()

    @property
    def is_a_check(self) -> bool:
        """It is the condition of an `assert`, or of an `if` that only raises."""
        return self.number in _checks("".join(linecache.getlines(self.file)))


def calling_frame(passing: Iterable[str]) -> FrameType:
    """The nearest caller whose file's path starts with none of these."""
    frame, passed = sys._getframe(1), (__file__, *passing)
    while frame.f_back and frame.f_code.co_filename.startswith(passed):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)


def model_line(hook_file: str) -> Line:
    return line_of(calling_frame([hook_file, TORCH, _NUMPY]))


@functools.lru_cache(maxsize=16)
def _checks(source: str) -> set[int]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # A notebook's cell, or a file that changed since its import.
        return set()
    tests = (
        node.test
        for node in nodes
        if isinstance(node, ast.Assert)
        or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise))
    )
    return {line for test in tests for line in range(test.lineno, (test.end_lineno or 0) + 1)}
