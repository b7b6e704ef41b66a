"""The one call that must work before any check can mean something. It judges no value."""

from mlconform.adapter import Device
from mlconform.checking.boundary import call
from mlconform.checking.compare import received
from mlconform.contracts.pipeline.declared import check_declarations
from mlconform.contracts.pipeline.harness import Pipelines
from mlconform.contracts.pipeline.protocol import PipelineAdapter
from mlconform.contracts.pipeline.sources import table
from mlconform.errors import ProtocolError


def smoke(adapter: PipelineAdapter, device: Device) -> None:
    check_declarations(adapter)
    # No gate is built here, so the time limit has no effect.
    with Pipelines(adapter, time_limit=1) as pipelines:
        built = pipelines.build(table(8))
        reader = built.iterate().reader
        names = list(received(call(reader.read), "what read() returned"))
    if not set(built.recipe.names) <= set(names):
        raise ProtocolError(
            f"read() returned the columns {names}. Use the recipe's: {built.recipe.names}."
        )
