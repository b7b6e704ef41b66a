"""An export in a process whose writes fail, as they do on a full disk."""

import os
import resource
import sys
from pathlib import Path
from typing import Any

from mlconform.checking import Device, Processes, Raised
from mlconform.contracts.exporter.harness.exporter import Exporter
from mlconform.contracts.exporter.protocol import ExporterAdapter, Format

ROOM = 64
"""The bytes that each file has room for."""


def reported_on_a_full_disk(exporter: Exporter, form: Format, processes: Processes) -> Path | None:
    """The artifact, if the export reports one as a success."""
    with processes.open() as child:
        child.start(_export, exporter.device, form, exporter.folder(), exporter.folder())
        try:
            path: Path | None = child.result()
        except Raised:  # A writer in C++ may abort the process, which nobody takes for a success.
            return None
    return path


def _export(
    adapter: ExporterAdapter[Any], device: Device, form: Format, scratch: Path, folder: Path
) -> Path | None:
    exporter = Exporter(adapter, device, scratch)
    action, example = exporter.of_model(exporter.samples.model()), exporter.samples.example
    # Python would keep the cut bytecode of a module that the export imports.
    sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, before[1]))
    try:
        export = exporter.export_once(action, [form], folder=folder, example=example)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    return export.paths.get(form.name)
