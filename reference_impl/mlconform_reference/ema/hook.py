"""What the runner calls, and in which order."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlconform_reference.ema.runner import Runner


class Priority(IntEnum):
    """Lower runs earlier. Any integer will do; equal ones run in the order given."""

    OPTIMIZER = 20
    EMA = 40
    NORMAL = 50
    CHECKPOINT = 80


class Hook:
    """Override what you need."""

    priority: int = Priority.NORMAL
    steps_optimizer: bool = False
    """Whether this hook does the training. If so, it calls `runner.count_step` after each step."""
    saves_checkpoints: bool = False
    """Whether this hook calls `runner.save`. A run that could not resume is then refused early."""
    saves_for_all: bool = False
    """Whether it saves only with `runner.save_for_all`, for which the runner prepares nothing."""

    @property
    def name(self) -> str:
        """The key of this hook's state in a checkpoint."""
        return type(self).__name__

    def around_run(self, runner: "Runner") -> AbstractContextManager[object]:
        """Is entered before `before_run`, and left however the run ends."""
        return nullcontext()

    def before_run(self, runner: "Runner") -> None:
        """Comes before any checkpoint is loaded."""

    def before_epoch(self, runner: "Runner") -> None:
        pass

    def around_batch(self, runner: "Runner") -> AbstractContextManager[object]:
        """Holds the forward pass and `after_batch`, except that of hooks which may save."""
        return nullcontext()

    def after_batch(self, runner: "Runner") -> None:
        """`runner.loss` is this batch's."""

    def after_step(self, runner: "Runner") -> None:
        """The optimiser has changed the weights: not on a micro-batch, nor on a skipped step."""

    def after_last_batch(self, runner: "Runner") -> None:
        """Comes before validation."""

    def around_validation(self, runner: "Runner") -> AbstractContextManager[object]:
        return nullcontext()

    def after_epoch(self, runner: "Runner") -> None:
        """Comes after validation. `runner.epoch` already counts this epoch."""

    def after_run(self, runner: "Runner") -> None:
        """Not called if the run raises."""

    def state_dict(self) -> dict[str, Any] | None:
        """Tensors and plain values for the checkpoint, or None for a hook without state."""
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
