"""An `Accelerator` whose loader saves its own position."""

from mlconform.targets.accelerate.distributed import Accelerate


class AccelerateStateful(Accelerate):
    packages = ("accelerate", "torchdata", "torch")
    has_stateful_loader = True
    # Only what the loader has a part in. The target `accelerate` has the rest.
    capabilities = (
        "replicated",
        "shuffle",
        "stream",
        "loader_workers",
        "checkpoint",
        "resume_data",
    )
