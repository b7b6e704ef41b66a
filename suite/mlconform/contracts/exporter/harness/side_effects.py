"""What an export changes outside its folder, in a fresh process: some changes happen only once."""

import builtins
import copy
import os
import random
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlconform.checking import Device, Processes, ProtocolError, Violation, arrange
from mlconform.contracts.exporter.harness.exporter import Exporter
from mlconform.contracts.exporter.harness.failed_exports import failing_formats, unexportable
from mlconform.contracts.exporter.protocol import ExporterAdapter


class Footprint(NamedTuple):
    stray_files: list[str]
    changed: Mapping[str, list[str]]
    """Descriptions, under "python" and "framework", and "failed" for those of a failed export."""


def footprint_of(exporter: Exporter, processes: Processes) -> Footprint:
    def observe() -> Footprint:
        with processes.open() as child:
            child.start(_observe, exporter.device, exporter.folder())
            found: Footprint = child.result()
        return found

    return exporter.once("footprint", observe)


def _observe(adapter: ExporterAdapter[Any], device: Device, root: Path) -> Footprint:
    working, temporary, outputs = (root / name for name in ("working", "temporary", "outputs"))
    for folder in (working, temporary, outputs):
        folder.mkdir()
    exporter = Exporter(adapter, device, outputs)
    models = [exporter.samples.model() for _ in range(2)]
    probe, oracle = exporter.samples.probe, exporter.samples.eager
    oracle(exporter.samples.example, models[0]), oracle(probe)
    os.chdir(working)
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
    # Advance the generators, so that an export which sets the same seed as make_model() shows.
    random.random(), np.random.random()
    before = _states(adapter)
    export = exporter.export(exporter.of_model(models[0]))
    after = _states(adapter)
    export.require_any(exporter.formats)
    stray = [f"{name} in the working directory" for name in _files(working)]
    beside = (
        name for name in _files(outputs) if not export.own_folders & set((outputs / name).parents)
    )
    stray += [f"{name} beside the output folder" for name in beside]
    # A cache is filled once, and a leak grows.
    if cached := _files(temporary):
        exporter.export(exporter.of_model(models[1]))
        stray += [
            f"{name} in the temporary folder" for name in _files(temporary) if name not in cached
        ]
    changed = {kind: _changes(before[kind], after[kind]) for kind in before}
    try:
        got = oracle(probe, exporter.samples.model())
        exporter.matcher(exporter.formats[0]).assert_same(got=got, expected=oracle(probe), when="")
    except (ProtocolError, Violation):  # Such as by a patch of the framework that is left in.
        changed["python"].append("what a new model computes")
    return Footprint(stray, changed | {"failed": _changes_by_a_failure(exporter)})


def _changes_by_a_failure(exporter: Exporter) -> list[str]:
    """Only those that a good export has not made already."""
    if not exporter.has("unexportable"):
        return []
    action, before = exporter.of_model(unexportable(exporter)), _states(exporter.adapter)
    exporter.export_once(action, failing_formats(exporter)[:1])
    after = _states(exporter.adapter)
    return [change for kind in before for change in _changes(before[kind], after[kind])]


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def _states(adapter: ExporterAdapter[Any]) -> dict[str, Mapping[str, object]]:
    python = {
        "the state of random": random.getstate(),
        "the state of numpy.random": np.random.get_state(),
        "print": builtins.print,
        "sys.stdout": sys.stdout,
        "the working directory": str(Path.cwd()),
    }
    is_readable = "framework_state" in adapter.capabilities
    return {
        "python": python,
        "framework": copy.deepcopy(dict(arrange(adapter.framework_state))) if is_readable else {},
    }


def _changes(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [
        f"{name} (from {value} to {after.get(name)})" if isinstance(value, int) else name
        for name, value in before.items()
        if not _is_equal(value, after.get(name))
    ]


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return _is_equal(list(one.items()), list(other.items()))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    return np.array_equal(one, other) if hasattr(one, "shape") else bool(one == other)
