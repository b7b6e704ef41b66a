"""How each rank of a job ended, and the one result that all of them make."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mlconform.checking.exceptions import CheckEnded, Hung, Raised

# Of the innermost Python frame. The backward pass waits for the reduction of its gradients.
_COLLECTIVE = re.compile(
    r"/torch/(distributed/|nn/parallel/|_ops\.py)"
    r"|in \w*(_run_backward|all_?reduce|all_?gather|reduce_scatter|broadcast|barrier)\w*$"
)


@dataclass(eq=False)
class Rank:
    number: int
    notes: list[Any] = field(default_factory=list)
    """What it has sent, which outlasts its death."""
    has_returned: bool = False
    value: Any = None
    error: CheckEnded | None = None
    """Set if it raised, exited or died."""
    stack: str = ""
    """Set if it was still running when the job was ended. The main thread comes last."""

    @property
    def has_ended(self) -> bool:
        return self.has_returned or self.error is not None

    @property
    def has_failed(self) -> bool:
        """Whether a launcher would see a status other than 0."""
        return isinstance(self.error, Raised)

    @property
    def waits_in_a_collective(self) -> bool:
        main_thread = self.stack.rpartition("(most recent call first):\n")[2]
        return bool(_COLLECTIVE.search(main_thread.partition("\n")[0]))

    def __str__(self) -> str:
        if self.has_returned:
            return f"Rank {self.number} has returned."
        if self.error:
            state, details = "has failed", str(self.error)
        elif self.waits_in_a_collective:
            state, details = "waits in a collective", self.stack
        else:
            state, details = "is not in a collective", self.stack
        return f"Rank {self.number} {state}:\n{textwrap.indent(details, '  ')}"


@dataclass(frozen=True)
class Ranks:
    each: Sequence[Rank]
    first_failed: Rank | None
    stalled_for: float | None
    """The seconds without progress after which the job was ended, if it was."""

    def require_an_end(self, when: str = "") -> None:
        """Raise `Hung` unless every rank has ended, in whatever way."""
        if self.stalled_for is None:
            return
        waiting = [rank for rank in self.each if not rank.has_ended and rank.waits_in_a_collective]
        absent = [rank for rank in self.each if rank not in waiting]
        heading = f"No rank made progress for {self.stalled_for:.0f} s{when}."
        if waiting and absent:
            heading += (
                f" Waiting in a collective: {_named(waiting)}. Never came to it: {_named(absent)}."
            )
        elif waiting:
            heading += " All ranks wait, so they are probably in different collectives."
        advice = "If it is only slow, raise --timeout. Idle ranks get a quarter of that."
        raise Hung("\n".join([f"{heading} {advice}", *map(str, self.each)]))

    def values(self) -> list[Any]:
        """What each rank returned. Otherwise it raises as the first failure did."""
        if (first := self.first_failed) and first.error:
            others = [rank for rank in self.each if rank is not first]
            alike = [rank for rank in others if str(rank.error) == str(first.error)]
            lines = [str(first), *(str(rank) for rank in others if rank not in alike)]
            if alike:
                lines[0] = lines[0].replace(":", f", like {_named(alike)}:", 1)
            raise type(first.error)("\n".join(lines))
        self.require_an_end()
        return [rank.value for rank in self.each]


def _named(ranks: Sequence[Rank]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(str(rank.number) for rank in ranks)}"
