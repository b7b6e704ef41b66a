"""A small training loop, whose work is done by hooks."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from mlconform_reference.ema import checkpoint_file, resuming, rng_state
from mlconform_reference.ema.checkpoint_file import CheckpointError
from mlconform_reference.ema.data_state import DataState
from mlconform_reference.ema.hook import Hook, Priority
from mlconform_reference.ema.model_tensors import describe_misfit, describe_mismatch, unwrapped
from mlconform_reference.ema.ranks import Differences, Ranks, fingerprint
from mlconform_reference.ema.schedules import checked_count
from mlconform_reference.ema.sharding import refuse_sharded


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
        self._inputs = DataState((), {}, ())
        self._other_ranks: list[Differences] | None = None
        self._validations: list[ExitStack] = []

    @property
    def rank(self) -> int:
        """This process's rank under DDP, and otherwise 0."""
        return Ranks(self.model).rank

    def fit(
        self,
        batches: Iterable[Any],
        epochs: int,
        *,
        validate: Callable[[nn.Module], Any] | None = None,
        resume: str | os.PathLike[str] | None = None,
        resume_data: bool = True,
    ) -> None:
        """Train until `epochs` epochs are finished, counting those of the checkpoint `resume`.

        With `resume_data=False` the data keeps the position and the generators that it has now.
        """
        checked_count(epochs, "epochs", least=0)
        if not any(hook.steps_optimizer for hook in self.hooks):
            raise ValueError("No hook steps the optimiser. Add an OptimizerHook.")
        refuse_sharded(self.model)
        ranks = Ranks(self.model)
        others = {"model": unwrapped(self.model), "loss": self._compute_loss, "validate": validate}
        others |= {f"hooks[{position}]": hook for position, hook in enumerate(self.hooks)}
        self._inputs = DataState(batches, others, skip=[self, self.optimizer])
        with ExitStack() as stack:
            self._start(stack, ranks, resume, resume_data)
            while self.epoch < epochs:
                self._train_epoch()
                self.epoch += 1
                if validate:
                    self.metrics = self.validate(validate)
                self._end_epoch(ranks)
            for hook in self.hooks:
                hook.after_run(self)

    def _start(
        self,
        stack: ExitStack,
        ranks: Ranks,
        resume: str | os.PathLike[str] | None,
        resume_data: bool,
    ) -> None:
        with ranks.failing_together():
            for hook in self.hooks:
                stack.enter_context(hook.around_run(self))
        for hook in self.hooks:
            hook.before_run(self)
        own_start = fingerprint(self._inputs.generator_states()) if ranks.count > 1 else {}
        first_start = ranks.gather(own_start)[0]
        with ranks.failing_together():
            self._hook_states()  # Refuses a clash of names now, not at the first checkpoint.
            if any(hook.saves_checkpoints for hook in self.hooks):
                resuming.refuse_unresumable(self._inputs)
            if resume is not None:
                with checkpoint_file.opened(resume) as checkpoint:
                    resuming.choose_for_rank(
                        checkpoint, ranks, self._inputs, first_start, resume_data
                    )
                    self._load(checkpoint)
        if len(set(steps := ranks.gather((self.epoch, self.step)))) > 1:
            raise CheckpointError(
                f"The ranks start from different epochs and steps: {steps}. Give all of them the "
                "same checkpoint, on a file system that they share."
            )

    def _train_epoch(self) -> None:
        self._other_ranks = None
        self.model.train()
        for hook in self.hooks:
            hook.before_epoch(self)
        is_empty = True
        for batch in self._inputs.epoch():
            is_empty = False
            self.loss = self._compute_loss(self.model, batch)
            for hook in self.hooks:
                hook.after_batch(self)
        if is_empty:
            raise ValueError(
                f"Epoch {self.epoch + 1} has no batches. Pass data that is not empty and can be "
                "iterated once per epoch, such as a DataLoader. If the checkpoint's position is "
                "the end of the data, pass resume_data=False."
            )
        for hook in self.hooks:
            hook.after_last_batch(self)

    def _end_epoch(self, ranks: Ranks) -> None:
        for hook in self.hooks:
            if hook.priority < Priority.CHECKPOINT:
                hook.after_epoch(self)
        # Here and not in `save`, which then waits for nobody and may be called by one rank.
        if ranks.count > 1:
            if consolidate := getattr(self.optimizer, "consolidate_state_dict", None):
                consolidate()  # A ZeroRedundancyOptimizer then gives the first rank all of it.
            self._other_ranks = ranks.differences(self._own_state(has_optimizer=not consolidate))
        with ranks.failing_together():
            for hook in self.hooks:
                if hook.priority >= Priority.CHECKPOINT:
                    hook.after_epoch(self)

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
            self._validations.append(scopes := stack.enter_context(ExitStack()))
            stack.callback(self._validations.pop)
            self._enter_validation(scopes)
            with torch.no_grad():
                return function(self.model)

    def _enter_validation(self, scopes: ExitStack) -> None:
        for hook in self.hooks:
            scopes.enter_context(hook.around_validation(self))

    @contextmanager
    def _outside_validation(self) -> Iterator[None]:
        """During validation the model may hold an average, and a checkpoint needs the weights."""
        for scopes in reversed(self._validations):
            scopes.close()
        try:
            yield
        finally:
            for scopes in self._validations:
                self._enter_validation(scopes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint atomically. Call it between epochs, and under DDP on rank 0."""
        if Ranks(self.model).count > 1 and (self._other_ranks is None or self.rank):
            raise CheckpointError(
                f"Cannot write {os.fspath(path)} without the other ranks' state. Save on rank 0, "
                "in `after_epoch` of a hook whose priority is at least Priority.CHECKPOINT."
            )
        counters = {"epoch": self.epoch, "step": self.step}
        with self._outside_validation():
            state = counters | self._own_state() | {"ranks": self._other_ranks or []}
            checkpoint_file.write(path, state)

    def _own_state(self, has_optimizer: bool = True) -> dict[str, Any]:
        data = self._inputs.state_dict()
        return {
            "model": unwrapped(self.model).state_dict(),
            "optimizer": self.optimizer.state_dict() if has_optimizer else None,
            "hooks": self._hook_states(),
            "random": checkpoint_file.without_numpy(rng_state.global_states()),
            "data": checkpoint_file.without_numpy(data),
        }

    def _hook_states(self) -> dict[str, Any]:
        states = [(hook.name, hook.state_dict()) for hook in self.hooks]
        states = [(name, state) for name, state in states if state is not None]
        for name, count in Counter(name for name, _ in states).items():
            if count > 1:
                raise ValueError(
                    f"{count} hooks with state are named {name!r}. Give each a different `name`, "
                    "under which a checkpoint stores its state."
                )
        return dict(states)

    def _load(self, checkpoint: Mapping[str, Any]) -> None:
        model = unwrapped(self.model)
        if problem := describe_misfit(checkpoint["model"], model):
            raise ValueError(f"It was saved from a different model: {problem}")
        # Going on without a hook's state would lose it from all later checkpoints.
        stateful = dict.fromkeys(self._hook_states())
        if problem := describe_mismatch(dict.fromkeys(checkpoint["hooks"]), stateful):
            raise ValueError(
                f"It was written with other hooks: {problem}. Resume with the hooks of the run "
                "that saved it."
            )
        if checkpoint["data"]:
            self._inputs.load_state_dict(checkpoint_file.with_numpy(checkpoint["data"]))
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        for hook in self.hooks:
            if hook.name in stateful:
                hook.load_state_dict(checkpoint["hooks"][hook.name])
        model.load_state_dict(checkpoint["model"])
        self.epoch, self.step = checkpoint["epoch"], checkpoint["step"]
        rng_state.set_global_states(checkpoint_file.with_numpy(checkpoint["random"]))
