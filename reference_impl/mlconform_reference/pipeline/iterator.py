"""What the training loop iterates over."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, Generic, Self, TypeVar

from mlconform_reference.pipeline import config
from mlconform_reference.pipeline.errors import PipelineError
from mlconform_reference.pipeline.operator import Operator
from mlconform_reference.pipeline.position import Position, from_state, to_state
from mlconform_reference.pipeline.rows import Values
from mlconform_reference.pipeline.session import Session

_Item = TypeVar("_Item")


class DatasetIterator(Generic[_Item]):
    """Each `for` loop over it is one epoch. Get one from `create_dict_iterator` or its sibling."""

    def __init__(
        self,
        last: Operator,
        epochs: int | None,
        present: Callable[[Values], _Item],
        *,
        plain: bool = False,
    ) -> None:
        """A `plain` one is what `iter(dataset)` gives: as usual in Python, it ends up empty."""
        self._plain = plain
        self._last = last
        self._epochs = epochs
        self._present = present
        seed = config.next_seed(last)
        config.set_next_seed(last, config.seed_after(seed))
        self._open(Position(seed))

    def _open(self, position: Position) -> None:
        self._session = Session(self._last, position, self._epochs)
        # Also runs when the interpreter exits.
        self._close = weakref.finalize(self, self._session.close)

    @property
    def epoch(self) -> int:
        """How many epochs have ended."""
        return self._session.epoch.number

    @property
    def _within_epoch(self) -> bool:
        return not self._session.closed and self._session.epoch.position().cursor is not None

    def __iter__(self) -> Self:
        if self._session.finished and not self._plain:
            raise PipelineError(
                f"This iterator has given all of its {self._epochs} epoch(s). Create it with a "
                "larger num_epochs, or create a new one."
            )
        return self

    def __next__(self) -> _Item:
        try:
            values = self._session.next()
        except PipelineError:
            # Or the finaliser would keep the error, and its traceback the caller's variables.
            if self._session.closed:
                self._close()
            raise
        if values is None:
            raise StopIteration
        return self._present(values)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, whatever has been prefetched."""
        return to_state(self._session.epoch.position(), self._last)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from there. A state that is refused changes nothing."""
        position = from_state(state, self._last)
        begun = position.epoch + (position.cursor is not None)
        if self._epochs is not None and begun > self._epochs:
            raise ValueError(
                f"The state is from epoch {begun}, but this iterator has only {self._epochs}. "
                "Create it with the num_epochs of the whole run."
            )
        self._close()
        self._open(position)
        config.set_next_seed(self._last, config.seed_after(position.seed))

    def close(self) -> None:
        """End the threads and processes. Dropping the iterator does the same."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
