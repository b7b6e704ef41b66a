"""DeepSpeed's ZeRO 2 with the optimiser offloaded, which sums gradients in buffers of its own."""

from typing import Any, ClassVar

from mlconform.targets.deepspeed.trainer import DeepSpeedTrainer


class DeepSpeedOffload(DeepSpeedTrainer):
    capabilities = ("clip", "accumulate")
    more_config: ClassVar[dict[str, Any]] = {
        "zero_optimization": {
            "stage": 2,
            "offload_optimizer": {"device": "cpu"},
            "reduce_bucket_size": 10_000,  # By default it would take 2 GB.
        },
        # Otherwise it takes only its own Adam.
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
