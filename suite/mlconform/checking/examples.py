"""Run a check on generated examples."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mlconform.checking.scenarios import Scenario, try_scenarios

if TYPE_CHECKING:
    from hypothesis.stateful import RuleBasedStateMachine
    from hypothesis.strategies import SearchStrategy

Guard = Callable[[], AbstractContextManager[None]]
"""Goes round the body of each rule of a state machine."""


@dataclass(frozen=True)
class ForAll:
    """Hypothesis is imported late, because each worker of a target imports this module."""

    thorough: bool
    shrink: bool
    known_parts: tuple[str, ...] = ()
    """Those that are expected to fail. Trying them first spares the shrinking of a scenario."""

    def __call__(self, check: Callable[..., None], **strategies: "SearchStrategy[Any]") -> None:
        """Call `check` with keyword arguments drawn from `strategies`."""
        from mlconform.checking import hypothesis_runs

        chosen = hypothesis_runs.fixed_settings(thorough=self.thorough, shrink=self.shrink)
        hypothesis_runs.try_examples(check, strategies, chosen)

    def sequences(self, machine: Callable[[Guard], "RuleBasedStateMachine"]) -> None:
        """Run a state machine. Its failures must tell of the steps that led to them."""
        from mlconform.checking import hypothesis_runs

        chosen = hypothesis_runs.fixed_settings(thorough=self.thorough, shrink=self.shrink)
        hypothesis_runs.try_sequences(machine, chosen)

    def scenarios(
        self,
        check: Callable[[Scenario], None],
        features: Iterable[str | Sequence[str]],
        conflicts: Iterable[Iterable[str]] = (),
    ) -> None:
        """Call `check` until every pair of features has met, or every triple in a thorough run.

        Each smallest set of features that fails is a part of the case, such as "delay+resume".
        If `check` raises `NotApplicable`, the features that cause that are no longer combined,
        and the report lists them.

        Args:
            check: Runs one scenario, and judges it.
            features: Names, in the order in which a part lists them. A list of names stands for
                alternatives, of which at most one is on. Users store these: never rename one.
            conflicts: Sets of features that are never all on.
        """
        strength = 3 if self.thorough else 2
        try_scenarios(
            check,
            features,
            conflicts,
            strength=strength,
            shrink_picks=self.shrink,
            known=self.known_parts,
        )
