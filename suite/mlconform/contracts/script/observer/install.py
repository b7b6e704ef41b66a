"""Start observing: files at once, and training when torch has been imported."""

from __future__ import annotations

import json
import os
import random
import sys
import zlib
from typing import Any

from .events import PLAN_VARIABLE, Plan, TorchImported
from .files import Files
from .patching import after_import
from .recorder import Recorder

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def install() -> None:
    # A program that the script starts with another environment is left alone.
    if PLAN_VARIABLE not in os.environ:
        return
    recorder = Recorder(Plan(**json.loads(os.environ[PLAN_VARIABLE])))
    random.seed(_own_seed(recorder.plan))
    files, unused = Files(recorder), random.getstate()
    sys.addaudithook(files.on_audit_event)

    def observe_training(torch: Any) -> None:
        from . import loaders, optimizers, passes, schedulers, seeds

        # A spawned process has learnt its name by now. The script may have seeded it already.
        if random.getstate() == unused:
            random.seed(_own_seed(recorder.plan))
        torch.default_generator.manual_seed(_own_seed(recorder.plan))
        torch.cuda.manual_seed_all(_own_seed(recorder.plan))
        with recorder.guard():
            known = optimizers.Optimizers(recorder)
            passes.Passes(recorder, known)
            schedulers.Schedulers(recorder, known)
            loaders.Loaders(recorder)
            seeds.observe(recorder)
            files.observe_torch(torch)
        recorder.record(TorchImported())

    after_import("numpy.random", lambda module: module.seed(_own_seed(recorder.plan)))
    after_import("safetensors", files.observe_safetensors)
    after_import("torch._dynamo", _run_eagerly)
    after_import("torch", observe_training)


def _run_eagerly(dynamo: Any) -> None:
    """Compiled code would hide its passes. A compiled module keeps its wrapper, and its keys."""
    if hasattr(dynamo, "set_stance"):
        dynamo.set_stance("force_eager")
    else:
        dynamo.config.disable = True


def _own_seed(plan: Plan) -> int:
    """Processes that nobody seeds have different numbers, and so they must here."""
    module = sys.modules.get("multiprocessing.process")
    name = module.current_process().name if module else "MainProcess"
    rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0")
    return zlib.crc32(f"{plan.seed} {rank} {name}".encode())
