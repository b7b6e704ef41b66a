import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from mlconform.adapter import Device
from mlconform.contracts.exporter.harness import Exporter, Exporters
from mlconform.contracts.exporter.protocol import ExporterAdapter


@pytest.fixture(scope="session")
def exporters() -> Iterator[Exporters]:
    """One per device for the whole process."""
    with tempfile.TemporaryDirectory() as folder:
        made: dict[Device, Exporter] = {}
        yield lambda adapter, device: made.setdefault(
            device, Exporter(adapter, device, Path(folder))
        )


@pytest.fixture
def exporter(adapter: ExporterAdapter[Any], device: Device, exporters: Exporters) -> Exporter:
    exporter = exporters(adapter, device)
    exporter.begin_check()
    return exporter
