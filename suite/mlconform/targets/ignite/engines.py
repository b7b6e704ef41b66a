"""What the trainer and the distributed adapter set up alike."""

from typing import Any

import torch
from ignite.contrib.engines.common import setup_common_training_handlers
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Average
from torch import nn
from torch.utils.data import DistributedSampler


def supervised_trainer(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Any,
    *,
    scheduler: Any,
    sampler: object,
    accumulate: int,
    loss_scale: float | None,
    **options: Any,
) -> tuple[Any, dict[str, Any]]:
    """The engine, with the batch's loss over all ranks as a metric, and the objects to save."""
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if loss_scale:
        # Ignite autocasts only CUDA operations, so the model stays in float32.
        objects["scaler"] = torch.amp.GradScaler("cpu", loss_scale)
        options |= {"amp_mode": "amp", "scaler": objects["scaler"]}
    trainer = create_supervised_trainer(
        model, optimizer, loss, gradient_accumulation_steps=accumulate, **options
    )
    # This adds `TerminateOnNan`, and tells the sampler each epoch.
    setup_common_training_handlers(
        trainer, sampler if isinstance(sampler, DistributedSampler) else None, with_pbars=False
    )
    # An iteration is a micro-batch, and the job's schedule counts updates.
    trainer.add_event_handler(Events.ITERATION_STARTED(every=accumulate), scheduler)
    Average().attach(trainer, "loss", usage="batch_wise")
    return trainer, objects | {"trainer": trainer}
