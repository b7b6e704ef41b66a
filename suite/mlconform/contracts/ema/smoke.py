"""The one call that must work before any check can mean something. It judges no value."""

from typing import Any

from mlconform.adapter import Device
from mlconform.contracts.ema.declared import check_declarations
from mlconform.contracts.ema.harness import Ema
from mlconform.contracts.ema.protocol import EmaAdapter, Schedule
from mlconform.contracts.ema.tensors import layer
from mlconform.errors import ProtocolError


def smoke(adapter: EmaAdapter[Any], device: Device) -> None:
    check_declarations(adapter)
    with Ema(adapter) as ema:
        model = ema.model(layer(), device)
        values = model.values_at(1)
        model.write(values)
        model.require_values(values, "after write()")
        subject = ema.attach(model, Schedule(0.9))
        subject.advance(blends=1)
        names = subject.read().keys()
    if not names & values.keys():
        raise ProtocolError(
            f"Average.read() returned the names {list(names)}. Use the model's: {list(values)}."
        )
