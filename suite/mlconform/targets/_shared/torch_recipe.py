"""The training loop of torch's tutorials, with `torch.distributed.checkpoint`."""

import contextlib
import pickle
from abc import abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from mlconform.contracts.distributed import Conventions, Job, Observer, Trained, pytorch

CAPABILITIES = (
    *("accumulate", "deferred_sync", "clip", "schedule", "loss_scaling"),
    *("shuffle", "stream", "loader_workers", "checkpoint", "async_save", "consolidate"),
)


class AppState:
    """What is saved. `dcp` calls these two methods."""

    def __init__(self, job: Job, model: nn.Module, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.scheduler = pytorch.scheduler(job, optimizer)
        kind, scale = pytorch.device(job).type, job.loss_scale
        self.scaler = torch.amp.GradScaler(kind, scale or 1.0, enabled=bool(scale))
        self.epoch = self.step = 0

    def state_dict(self) -> dict[str, Any]:
        others = {"scheduler": self.scheduler.state_dict(), "scaler": self.scaler.state_dict()}
        state = {"model": get_model_state_dict(self.model), "epoch": self.epoch, "step": self.step}
        if not isinstance(self.optimizer, ZeroRedundancyOptimizer):
            return state | others | {"optim": get_optimizer_state_dict(self.model, self.optimizer)}
        # That function raises for this optimiser, whose own manual has one rank save all.
        self.optimizer.consolidate_state_dict()
        own = [self.optimizer.state_dict() if distributed.get_rank() == 0 else None]
        distributed.broadcast_object_list(own)
        return state | others | {"zero": pickle.dumps(own[0])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_model_state_dict(self.model, state["model"])
        if "zero" in state:
            self.optimizer.load_state_dict(pickle.loads(state["zero"]))
        else:
            set_optimizer_state_dict(self.model, self.optimizer, state["optim"])
        self.scheduler.load_state_dict(state["scheduler"])
        self.scaler.load_state_dict(state.get("scaler", {}))
        self.epoch, self.step = state["epoch"], state["step"]


class TorchRecipe(pytorch.TorchAdapter):
    packages = ("torch",)
    devices = ("cpu", "gpu")
    conventions = Conventions(short_window="carried")

    @abstractmethod
    def prepare(self, job: Job, probe: pytorch.Probe) -> tuple[nn.Module, Optimizer]: ...

    @abstractmethod
    def syncing(self, model: Any, is_due: bool) -> AbstractContextManager[object]: ...

    def around_epoch(self, job: Job, state: AppState) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        device = pytorch.device(job)
        if job.device == "gpu":
            torch.cuda.set_device(device)
        distributed.init_process_group("cpu:gloo,cuda:nccl" if job.device == "gpu" else "gloo")
        if job.is_seeded:
            torch.manual_seed(job.seed + job.data_rank)
        state = AppState(job, *self.prepare(job, pytorch.Probe(job, observer).to(device)))
        # dcp writes this file last.
        complete = sorted(folder.glob("step_*/.metadata")) if job.save_every else []
        if complete:
            dcp.load({"app": state}, checkpoint_id=complete[-1].parent)
        self._fit(job, folder, observer, state)
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = get_model_state_dict(state.model, options=options) if job.consolidate else {}
        consolidated = {name: each.numpy() for name, each in whole.items()}  # type: ignore[union-attr]
        return pytorch.trained(state.model, consolidated=consolidated)

    def _fit(self, job: Job, folder: Path, observer: Observer, state: AppState) -> None:
        loader, batches, saving = pytorch.loader(job), 0, None
        # Its collectives run beside those of training.
        group = distributed.new_group(backend="gloo") if job.async_save else None
        while state.epoch < job.epochs:
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(state.epoch)
            with self.around_epoch(job, state):
                for batch in loader:
                    batches += 1
                    self._train_on(batch, job, observer, state, batches % job.accumulate == 0)
            state.epoch += 1
            if job.save_every and state.step % job.save_every == 0:
                if saving:
                    saving.result()
                save: Any = dcp.async_save if job.async_save else dcp.save
                path = folder / f"step_{state.step:06}"
                started = save({"app": state}, checkpoint_id=path, process_group=group)
                saving = started if job.async_save else None
        if saving:
            saving.result()

    def _train_on(
        self, batch: pytorch.Batch, job: Job, observer: Observer, state: AppState, steps: bool
    ) -> None:
        model, optimizer, scaler = state.model, state.optimizer, state.scaler
        batch = {name: each.to(pytorch.device(job)) for name, each in batch.items()}
        with self.syncing(model, steps or not job.defer_sync):
            scaler.scale(pytorch.mean_loss(model, batch) / job.accumulate).backward()
        if steps:
            scaler.unscale_(optimizer)
            if job.clip:
                nn.utils.clip_grad_norm_(model.parameters(), job.clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            state.scheduler.step()
            state.step += 1
            observer.updated(lambda: pytorch.weights(model))
