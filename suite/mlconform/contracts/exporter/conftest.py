import contextlib
from collections.abc import Iterator
from typing import Any

import pytest

from mlconform.adapter import Device
from mlconform.contracts.exporter.harness import Exporter, Exporters
from mlconform.contracts.exporter.protocol import ExporterAdapter


@pytest.fixture(scope="session")
def exporters() -> Iterator[Exporters]:
    """One per device for the whole process."""
    made: dict[Device, Exporter] = {}
    with contextlib.ExitStack() as stack:

        def exporter_on(adapter: ExporterAdapter[Any], device: Device) -> Exporter:
            if device not in made:
                made[device] = stack.enter_context(Exporter(adapter, device))
            return made[device]

        yield exporter_on


@pytest.fixture
def exporter(adapter: ExporterAdapter[Any], device: Device, exporters: Exporters) -> Exporter:
    exporter = exporters(adapter, device)
    exporter.begin_check()
    return exporter
