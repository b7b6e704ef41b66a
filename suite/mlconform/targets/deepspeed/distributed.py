"""DeepSpeed's engine with ZeRO 1 to 3."""

from pathlib import Path
from typing import Any

from .engine import deepspeed  # isort: skip (it chooses the accelerator)

import torch
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from torch.utils.data import DistributedSampler

from mlconform.contracts.distributed import Arrays, Conventions, Job, Observer, Trained, pytorch

_STAGES = {"sharded_optimizer": 1, "sharded_gradients": 2, "fully_sharded": 3}


def _config(job: Job) -> dict[str, Any]:
    # Its sizes are meant for billions of weights. By default it would shard none of the probe's.
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
    return {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": job.clip or 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": _STAGES[job.layout],
            "stage3_param_persistence_threshold": 0,
            **sizes,
        },
    }


def _weights(engine: Any) -> Arrays:
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return pytorch.weights(engine)


def _converted(folder: Path) -> Arrays:
    """What the script `zero_to_fp32.py` writes, which it leaves in each checkpoint folder."""
    convert_zero_checkpoint_to_fp32_state_dict(str(folder), str(folder / "whole"))
    whole = torch.load(folder / "whole/pytorch_model.bin", weights_only=True)
    return {name: each.detach().numpy() for name, each in whole.items()}


class DeepSpeed(pytorch.TorchAdapter):
    packages = ("deepspeed", "torch")
    capabilities = (
        *_STAGES,
        "accumulate",
        "clip",
        "schedule",
        "stream",
        "checkpoint",
        "consolidate",
    )
    conventions = Conventions(short_window="carried")

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        deepspeed.init_distributed("gloo")
        if job.is_seeded:
            torch.manual_seed(job.seed + job.rank)
        probe, loader = pytorch.Probe(job, observer), pytorch.loader(job)
        engine, *_ = deepspeed.initialize(
            model=probe,
            optimizer=pytorch.optimizer(job, probe.parameters()),
            lr_scheduler=lambda optimizer: pytorch.scheduler(job, optimizer),
            config=_config(job),
        )
        _, saved = engine.load_checkpoint(folder) if job.save_every else (None, None)
        for epoch in range(saved["epoch"] if saved else 0, job.epochs):
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(epoch)
            for batch in loader:
                engine.backward(pytorch.mean_loss(engine, batch))
                is_update = engine.is_gradient_accumulation_boundary()
                engine.step()
                if is_update:
                    observer.updated(lambda: _weights(engine))
            if job.save_every and engine.global_steps % job.save_every == 0:
                engine.save_checkpoint(folder, client_state={"epoch": epoch + 1})
        if job.consolidate:
            engine.save_checkpoint(folder)
        consolidated = _converted(folder) if job.consolidate and job.rank == 0 else None
        return Trained(weights=_weights(engine), consolidated=consolidated)
