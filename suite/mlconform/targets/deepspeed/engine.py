"""DeepSpeed on its CPU accelerator, with Gloo for every collective."""

import contextlib
import os

os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed

__all__ = ["deepspeed"]

# The first rank on each machine would compile this for half a minute, while the others wait.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# Each rank would take seconds to import it.
with contextlib.suppress(ImportError):
    import deepspeed.runtime.zero.muon.muon_optimizer
