"""A small training loop, whose work is done by hooks."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from mlconform_reference.ema import checkpoint_file
from mlconform_reference.ema.hook import Hook
from mlconform_reference.ema.model_tensors import describe_mismatch, shapes, unwrapped
from mlconform_reference.ema.schedules import checked_count


class Runner:
    """Runs epochs of `loss(model, batch)`. Among the hooks, an `OptimizerHook` does the training.

    Attributes:
        epoch: The epochs finished.
        step: The optimiser steps taken.
        loss: The current batch's loss.
        metrics: What `validate` last returned.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[[nn.Module, Any], torch.Tensor],
        hooks: Iterable[Hook],
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.hooks = tuple(sorted(hooks, key=lambda hook: hook.priority))
        self.epoch = 0
        self.step = 0
        self.loss = torch.zeros(())
        self.metrics: Any = None
        self._compute_loss = loss

    def fit(
        self,
        batches: Iterable[Any],
        epochs: int,
        *,
        validate: Callable[[nn.Module], Any] | None = None,
        resume: str | os.PathLike[str] | None = None,
    ) -> None:
        """Train until `epochs` epochs are finished, counting those of the checkpoint `resume`."""
        checked_count(epochs, "epochs", least=0)
        if not any(hook.steps_optimizer for hook in self.hooks):
            raise ValueError("No hook steps the optimiser. Add an OptimizerHook.")
        for hook in self.hooks:
            hook.before_run(self)
        self._hook_states()  # Refuses a clash of names now, not at the first checkpoint.
        if resume is not None:
            with checkpoint_file.opened(resume) as checkpoint:
                self._load(checkpoint)
        while self.epoch < epochs:
            self._train_epoch(batches)
            self.epoch += 1
            if validate:
                self.metrics = self.validate(validate)
            for hook in self.hooks:
                hook.after_epoch(self)
        for hook in self.hooks:
            hook.after_run(self)

    def _train_epoch(self, batches: Iterable[Any]) -> None:
        self.model.train()
        for hook in self.hooks:
            hook.before_epoch(self)
        is_empty = True
        for batch in batches:
            is_empty = False
            self.loss = self._compute_loss(self.model, batch)
            for hook in self.hooks:
                hook.after_batch(self)
        if is_empty:
            raise ValueError(
                f"Epoch {self.epoch + 1} has no batches. Pass something that can be iterated "
                "again, such as a DataLoader, and is not empty."
            )
        for hook in self.hooks:
            hook.after_last_batch(self)

    def count_step(self) -> None:
        """For the hook that steps the optimiser: tell all hooks that the weights have changed."""
        self.step += 1
        for hook in self.hooks:
            hook.after_step(self)

    def validate(self, function: Callable[[nn.Module], Any]) -> Any:
        """Call `function(model)` in evaluation mode, without gradients, in the hooks' scopes."""
        with ExitStack() as stack:
            for module in self.model.modules():
                stack.callback(setattr, module, "training", module.training)
            self.model.eval()
            for hook in self.hooks:
                stack.enter_context(hook.around_validation(self))
            with torch.no_grad():
                return function(self.model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint atomically. Call it between epochs: it holds no data position."""
        random = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            random["cuda"] = torch.cuda.get_rng_state()
        checkpoint_file.write(
            path,
            {
                "epoch": self.epoch,
                "step": self.step,
                "model": unwrapped(self.model).state_dict(),
                "optimizer": self.optimizer.state_dict(),
                "hooks": self._hook_states(),
                "random": random,
            },
        )

    def _hook_states(self) -> dict[str, Any]:
        states = [(hook.name, hook.state_dict()) for hook in self.hooks]
        states = [(name, state) for name, state in states if state is not None]
        for name, count in Counter(name for name, _ in states).items():
            if count > 1:
                raise ValueError(f"{count} hooks with state are named {name!r}. Name each its own.")
        return dict(states)

    def _load(self, checkpoint: Mapping[str, Any]) -> None:
        model = unwrapped(self.model)
        if problem := describe_mismatch(shapes(checkpoint["model"]), shapes(model.state_dict())):
            raise ValueError(f"It is of another model: {problem}")
        # Going on without a hook's state would lose it from all later checkpoints.
        stateful = dict.fromkeys(self._hook_states())
        if problem := describe_mismatch(dict.fromkeys(checkpoint["hooks"]), stateful):
            raise ValueError(f"It was written with other hooks: {problem}")
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        for hook in self.hooks:
            if hook.name in stateful:
                hook.load_state_dict(checkpoint["hooks"][hook.name])
        model.load_state_dict(checkpoint["model"])
        self.epoch, self.step = checkpoint["epoch"], checkpoint["step"]
        torch.set_rng_state(checkpoint["random"]["cpu"])
        if "cuda" in checkpoint["random"] and torch.cuda.is_available():
            torch.cuda.set_rng_state(checkpoint["random"]["cuda"])
