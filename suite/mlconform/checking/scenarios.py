"""Run a check on combinations of features, and shrink each one that fails."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from mlconform.checking.adapter_calls import note_activity
from mlconform.checking.covering import Covering, Features
from mlconform.checking.exceptions import CheckEnded, NotApplicable, PartsFailed, classify
from mlconform.core.errors import ProtocolError
from mlconform.core.outcome import MOST_FAILED_SCENARIOS, NO_FEATURES, Finding

_Value = TypeVar("_Value")


class Scenario:
    """The features that one run combines. `"delay" in scenario` says whether one is on."""

    def __init__(self, features: Sequence[str], seed: int, picks: Mapping[str, int]) -> None:
        self.features = tuple(features)
        self.name = "+".join(features) or NO_FEATURES
        self.seed = seed
        self.picks = dict(picks)
        self._steps: list[str] = []

    def __contains__(self, feature: str) -> bool:
        return feature in self.features

    def pick(self, name: str, choices: Sequence[_Value]) -> _Value:
        """One of `choices`, by the seed. List the simplest first: shrinking goes that way."""
        drawn = random.Random(f"{self.seed} {name}").randrange(len(choices))
        return choices[min(self.picks.setdefault(name, drawn), len(choices) - 1)]

    def step(self, text: str) -> None:
        """Say what the check does next. A failure, a hang and a crash list these steps."""
        self._steps.append(text)
        note_activity(f"In the scenario {self}")

    def __str__(self) -> str:
        steps = (f"  {number}. {text}" for number, text in enumerate(self._steps, 1))
        return "\n".join([f"{self.name}:", *steps])


class _Run(NamedTuple):
    scenario: Scenario
    ending: Exception | None

    @property
    def is_refused(self) -> bool:
        return isinstance(self.ending, NotApplicable)

    def ends_like(self, other: "_Run") -> bool:
        return self.ending is not None and self.is_refused == other.is_refused


class _Runs:
    def __init__(
        self, check: Callable[[Scenario], None], order: Sequence[str], known: Iterable[str]
    ) -> None:
        self._check = check
        self._order = order
        # In the order in which shrinking reaches them, so that the search takes the same path.
        self._known = sorted(
            (frozenset(name.split("+")) for name in known),
            key=lambda features: [each in features for each in reversed(order)],
        )

    def run(self, features: Features, seed: int, picks: Mapping[str, int]) -> _Run:
        scenario = Scenario([name for name in self._order if name in features], seed, picks)
        try:
            self._check(scenario)
        except (CheckEnded, ProtocolError) as error:
            if isinstance(error, NotApplicable) or classify(error).outcome.broke:
                return _Run(scenario, error)
            error.add_note(f"In the scenario {scenario}")
            raise
        finally:
            note_activity("")
        return _Run(scenario, None)

    def with_fewest_features(self, run: _Run) -> _Run:
        for known in self._known:
            if not run.is_refused and known <= set(run.scenario.features):
                tried = self.run(known, run.scenario.seed, run.scenario.picks)
                if tried.ends_like(run):
                    return tried
        for name in reversed(run.scenario.features):
            fewer = frozenset(run.scenario.features) - {name}
            tried = self.run(fewer, run.scenario.seed, run.scenario.picks)
            run = tried if tried.ends_like(run) else run
        return run

    def with_simplest_picks(self, run: _Run) -> _Run:
        for name, index in list(run.scenario.picks.items()):
            features, seed = frozenset(run.scenario.features), run.scenario.seed
            for simpler in range(index):
                tried = self.run(features, seed, run.scenario.picks | {name: simpler})
                if tried.ends_like(run):
                    run = tried
                    break
        return run


def try_scenarios(
    check: Callable[[Scenario], None],
    features: Iterable[str | Sequence[str]],
    conflicts: Iterable[Iterable[str]],
    *,
    strength: int,
    shrink_picks: bool,
    known: Iterable[str],
) -> None:
    groups = [[each] if isinstance(each, str) else list(each) for each in features if each]
    runs = _Runs(check, [name for group in groups for name in group], known)
    covering = Covering(groups, conflicts)
    findings: dict[str, Finding] = {}
    for seed, chosen in enumerate(_sets(covering, strength)):
        run = runs.run(chosen, seed, {})
        if run.ending is None:
            covering.cover(chosen)
            continue
        run = runs.with_fewest_features(run)
        covering.exclude(frozenset(run.scenario.features))
        if not run.is_refused:
            run = runs.with_simplest_picks(run) if shrink_picks else run
        elif run.ending and not run.scenario.features and not findings:
            raise run.ending
        findings[run.scenario.name] = _finding(run)
        if sum(each.outcome.broke for each in findings.values()) == MOST_FAILED_SCENARIOS:
            break
    if findings:
        raise PartsFailed(findings)


def _sets(covering: Covering, strength: int) -> Iterable[Features]:
    """The pairs come first, so that a thorough run finds all that a default run finds."""
    yield frozenset()
    for each in range(2, strength + 1):
        yield from covering.sets(each)


def _finding(run: _Run) -> Finding:
    assert run.ending
    if not run.is_refused:
        run.ending.add_note(f"The smallest scenario that fails is {run.scenario}")
    return classify(run.ending)
