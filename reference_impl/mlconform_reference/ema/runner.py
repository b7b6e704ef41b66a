"""A small training loop, whose work is done by hooks."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlconform_reference.ema import checkpoint_file, losses, replicas, resuming, run_state, sharding
from mlconform_reference.ema.checkpoint_file import CheckpointError
from mlconform_reference.ema.data_state import DataState
from mlconform_reference.ema.hook import Hook, Priority
from mlconform_reference.ema.model_tensors import unwrapped
from mlconform_reference.ema.ranks import Purpose, Ranks
from mlconform_reference.ema.saving import Request, Saver
from mlconform_reference.ema.schedules import checked_count

_END: Any = object()


class Runner:
    """Runs epochs of `loss(model, batch)`. Among the hooks, an `OptimizerHook` does the training.

    Attributes:
        epoch: The epochs finished.
        step: The optimiser steps taken.
        loss: The current batch's mean loss.
        targets: The current batch's weight: its number of targets, or 1 for a plain mean.
        step_loss: The last step's mean loss, over its batches on all ranks.
        is_last_batch: Whether the epoch ends with the current batch. None for data of no length.
        metrics: What `validate` last returned.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Callable[[nn.Module, Any], losses.Loss],
        hooks: Iterable[Hook],
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.hooks = tuple(sorted(hooks, key=lambda hook: hook.priority))
        self.epoch = 0
        self.step = 0
        self.loss = torch.zeros(())
        self.targets: torch.Tensor | float = 1
        self.step_loss = float("nan")
        self.is_last_batch: bool | None = None
        self.metrics: Any = None
        self._compute_loss = loss
        self._inputs = DataState((), {}, ())
        self._other_ranks: list[replicas.Differences] | None = None
        self._may_save_alone = False
        self._validations: list[ExitStack] = []
        self._last_saver = Saver(Ranks(model))
        self._is_running = False

    @property
    def ranks(self) -> Ranks:
        return self._saver.ranks

    @property
    def _saver(self) -> Saver:
        """Until a run starts, the model may still be wrapped or sharded."""
        if not self._is_running and not self._last_saver.ranks.are_those_of(self.model):
            self._last_saver.close()
            self._last_saver = Saver(Ranks(self.model))
        return self._last_saver

    @property
    def rank(self) -> int:
        """This process's rank among those of its model, which is 0 for a plain one."""
        return self.ranks.rank

    @property
    def is_sharded(self) -> bool:
        sharding.reshard(self.model)
        return any(map(sharding.is_sharded, self.model.parameters()))

    def fit(
        self,
        batches: Iterable[Any],
        epochs: int,
        *,
        validate: Callable[[nn.Module], Any] | None = None,
        resume: str | os.PathLike[str] | None = None,
        resume_data: bool = True,
        drop_uneven: bool = False,
    ) -> None:
        """Train until `epochs` epochs are finished, counting those of the checkpoint `resume`.

        Args:
            resume_data: If false, the data keeps the position and the generators that it has now.
            drop_uneven: End an epoch when one rank has no batch left. Otherwise that raises.
        """
        checked_count(epochs, "epochs", least=0)
        if not any(hook.steps_optimizer for hook in self.hooks):
            raise ValueError("No hook steps the optimiser. Add an OptimizerHook.")
        sharding.refuse_unsupported(self.model)
        others = {"model": unwrapped(self.model), "loss": self._compute_loss, "validate": validate}
        others |= {f"hooks[{position}]": hook for position, hook in enumerate(self.hooks)}
        self._inputs = DataState(batches, others, skip=[self, self.optimizer])
        self._other_ranks = None
        with ExitStack() as stack:
            has_begun = self._start(stack, resume, resume_data)
            while self.epoch < epochs:
                if not has_begun:
                    self._begin_epoch()
                self._train_epoch(batches, drop_uneven)
                self.epoch, has_begun = self.epoch + 1, False
                if validate:
                    self.metrics = self.validate(validate)
                self._end_epoch()
            self.wait_for_save()
            self._let_rank_0_save_alone()
            for hook in self.hooks:
                hook.after_run(self)
        self._let_rank_0_save_alone()  # Again, since a hook may have written an average back.

    def _start(
        self, stack: ExitStack, resume: str | os.PathLike[str] | None, resume_data: bool
    ) -> bool:
        """Returns whether the run is in the middle of an epoch."""
        ranks, has_begun = self.ranks, False
        self._is_running = True
        stack.callback(setattr, self, "_is_running", False)
        with ranks.failing_together():
            for hook in self.hooks:
                stack.enter_context(hook.around_run(self))
        stack.callback(self._saver.close)
        for hook in self.hooks:
            hook.before_run(self)
        saves = any(ranks.gather(any(hook.saves_checkpoints for hook in self.hooks)))
        late_hooks = self._hooks_that(save=True)
        self._may_save_alone = any(ranks.gather(not all(h.saves_for_all for h in late_hooks)))
        first_start = resuming.first_ranks_generators(self._inputs, ranks)
        with ranks.failing_together():
            run_state.hook_states(self)  # Refuses a clash of names now, not at the first save.
            if saves:
                resuming.refuse_unresumable(self._inputs)
            if resume is not None:
                checkpoint = resuming.load(self, self._inputs, resume, first_start, resume_data)
                has_begun = checkpoint["progress"] is not None
        if len(set(steps := ranks.gather((self.epoch, self.step)))) > 1:
            raise CheckpointError(
                f"The ranks start from different epochs and steps: {steps}. Give all of them the "
                "same checkpoint, on a file system that they share."
            )
        if has_begun:
            # The hooks set the epoch up again. What they do to the state, the checkpoint has.
            self._begin_epoch()
            run_state.restore(self, self._inputs, checkpoint)
        elif resume is None and not self.step and self.is_sharded:
            tensors = {**dict(self.model.named_parameters()), **dict(self.model.named_buffers())}
            replicas.refuse_unequal_replicas(tensors, ranks)
        return has_begun

    def _begin_epoch(self) -> None:
        self.model.train()
        self._inputs.begin_epoch(self.epoch)
        for hook in self.hooks:
            hook.before_epoch(self)

    def _train_epoch(self, batches: Iterable[Any], drop_uneven: bool) -> None:
        length = None
        with suppress(TypeError, NotImplementedError):
            length = len(batches)  # type: ignore[arg-type]
        with self._inputs.epoch() as iterator:
            while self._all_have(batch := next(iterator, _END), length, drop_uneven):
                self._train_on(batch)
            for _ in iterator:  # A surplus. A source's position must not stay inside this pass.
                pass
            if not self._inputs.taken:
                raise ValueError(
                    f"Epoch {self.epoch + 1} has no batches. Pass data that is not empty and can "
                    "be iterated once per epoch, such as a DataLoader. If the checkpoint's "
                    "position is the end of the data, pass resume_data=False."
                )
            for hook in self.hooks:
                hook.after_last_batch(self)

    def _all_have(self, batch: Any, length: int | None, drop_uneven: bool) -> bool:
        left = math.nan if length is None else length - self._inputs.taken
        have, lefts = self.ranks.meet(Purpose.BATCH, batch is not _END, left)
        self.is_last_batch = None if any(map(math.isnan, lefts)) else min(lefts) <= 0
        if any(have) and not all(have) and not drop_uneven:
            raise ValueError(
                f"In epoch {self.epoch + 1}, rank {have.index(False)} has no batch left while rank "
                f"{have.index(True)} has. Give all ranks the same number of batches, or pass "
                "drop_uneven=True to leave out the surplus."
            )
        return all(have)

    def _train_on(self, batch: Any) -> None:
        step = self.step
        with ExitStack() as scopes:
            for hook in self.hooks:
                scopes.enter_context(hook.around_batch(self))
            self.loss, self.targets = self._loss_of(batch)
            for hook in self._hooks_that(save=False):
                hook.after_batch(self)
        self._saver.raise_any_failure()
        with self._joining_saves() if self.step > step else nullcontext():
            for hook in self._hooks_that(save=True):
                hook.after_batch(self)

    def _loss_of(self, batch: Any) -> losses.Weighted:
        return losses.weighted(self._compute_loss(self.model, batch))

    def _hooks_that(self, *, save: bool) -> Sequence[Hook]:
        return [hook for hook in self.hooks if (hook.priority >= Priority.CHECKPOINT) == save]

    def _end_epoch(self) -> None:
        for hook in self._hooks_that(save=False):
            hook.after_epoch(self)
        if self._may_save_alone:
            self._let_rank_0_save_alone()
        with self._joining_saves():
            for hook in self._hooks_that(save=True):
                hook.after_epoch(self)
        self._other_ranks = None

    def _let_rank_0_save_alone(self) -> None:
        """Give it what the others hold, since they may wait at a barrier meanwhile."""
        if self.ranks.count > 1 and not self.is_sharded:
            self._other_ranks = replicas.differences(self._capture(), self.ranks)

    def _joining_saves(self) -> AbstractContextManager[None]:
        """In the block, one rank may save or stop for all."""
        return self.ranks.failing_together(lambda: self._saver.take_part(self._capture))

    def count_step(self) -> None:
        """For the hook that steps the optimiser: tell all hooks that the weights have changed."""
        self.step += 1
        self._inputs.note_step()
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

    def mean_loss(self, batches: Iterable[Any]) -> float:
        """For `validate`: over the batches of all ranks, which need not have equal numbers."""
        return losses.mean_over_ranks(self._loss_of, batches, self.ranks)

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

    def save(self, path: str | os.PathLike[str], *, in_background: bool = False) -> None:
        """Write one checkpoint for all ranks, atomically: a file, or a folder if it is sharded.

        All ranks call this. Under DDP, rank 0 writes alone in `after_epoch` of a hook whose
        priority is at least `Priority.CHECKPOINT`, and from `after_run` on.

        Args:
            in_background: Return once the state is copied. The next save, and `fit`, wait for it.
        """
        with self._outside_validation():
            if self._other_ranks is None:
                self._saver.save(self._capture, Request(Path(path), in_background, False))
            elif self.rank == 0:
                state = run_state.capture(self, self._inputs, consolidates=False)
                checkpoint_file.write(path, state | {"ranks": self._other_ranks})

    def save_for_all(self, path: Path, in_background: bool, then: Callable[[], None]) -> None:
        """For `CheckpointHook`. Ranks that have not called it join in after their own hooks."""
        self._saver.save(self._capture, Request(path, in_background, True), then)

    def wait_for_save(self) -> None:
        """Until a save in the background is whole. It raises what that raised."""
        self._saver.wait()

    def _capture(self) -> dict[str, Any]:
        return run_state.capture(self, self._inputs)
