"""DeepSpeed's engine on one rank without ZeRO, with its own `WarmupLR`."""

import functools
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from torch.utils.data import DataLoader

from mlconform import on_ranks
from mlconform.contracts.trainer import Job, Trained, TrainerAdapter, pytorch

from .engine import deepspeed


def _config(job: Job) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": job.batch_size,
        "gradient_accumulation_steps": job.accumulate,
        "gradient_clipping": job.clip or 0.0,
    }
    if job.warmup:
        settings = {"warmup_num_steps": job.warmup, "warmup_type": "linear"}
        config["scheduler"] = {"type": "WarmupLR", "params": settings}
    return config


def _fit(job: Job, config: dict[str, Any]) -> Trained:
    deepspeed.init_distributed("gloo")
    probe, losses = pytorch.Probe(job), {}
    engine, *_ = deepspeed.initialize(
        model=probe,
        optimizer=pytorch.optimizer(job, probe),
        lr_scheduler=functools.partial(pytorch.scheduler, job) if job.schedule else None,
        config=config,
    )
    batches = itertools.cycle(DataLoader(pytorch.dataset(job, job.train), job.batch_size))
    for inputs, labels in itertools.islice(batches, job.steps * job.accumulate):
        loss = probe.loss(engine(inputs), labels)
        losses[engine.global_steps + 1] = loss.item()
        engine.backward(loss)
        engine.step()
    weights, devices = pytorch.weights(probe.state_dict()), {engine.device.type}
    return Trained(step=engine.global_steps, weights=weights, losses=losses, devices=devices)


class DeepSpeedTrainer(TrainerAdapter):
    packages = ("deepspeed", "torch")
    # The loop and the evaluation are its user's, and the distributed contract has its checkpoints.
    capabilities: Collection[str] = ("schedule", "warmup", "group_rates", "clip", "accumulate")
    more_config: ClassVar[dict[str, Any]] = {}

    def train(self, job: Job, folder: Path) -> Trained:
        return on_ranks(1, functools.partial(_fit, job, _config(job) | self.more_config))[0]
