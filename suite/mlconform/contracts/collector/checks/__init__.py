"""The checks, and the one call that must work before any of them can mean something."""

import os

from mlconform.checking import Device, ProtocolError
from mlconform.contracts.collector.harness.collectors import Collectors
from mlconform.contracts.collector.harness.declarations import check_declarations
from mlconform.contracts.collector.protocol import CollectorAdapter


def smoke(adapter: CollectorAdapter, device: Device) -> None:
    check_declarations(adapter)
    # No job waits here, so the time limit only bounds the clean-up.
    with Collectors(adapter, time_limit=60) as collectors:
        workers = collectors.fewest_workers
        starts = collectors.open(2, workers=workers).collect().log.events("start")
    if not starts:
        raise ProtocolError(
            "collect() ran no job that the suite could see. Have a worker on this machine call "
            "job(item, policy) with the policy's bytes."
        )
    if collectors.has("processes") and starts[0].process.id == os.getpid():
        hint = " If it does so only with one worker, set Conventions(inline_when_alone=True)."
        raise ProtocolError(
            "It declares 'processes', but a job ran in the caller's process."
            + (hint if workers == 1 else "")
        )
    if collectors.has("children") and not starts[0].facts["has_run"]:
        raise ProtocolError("It declares 'children', but the job was not given `run`.")
