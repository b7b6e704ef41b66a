"""What a collector adapter implements."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from mlconform.core.adapter import Adapter, Part, needed_for

_Entry = TypeVar("_Entry")
Table = Mapping[str, Mapping[str, _Entry]]
"""By item, and then by key."""


class Stat(NamedTuple):
    default: float
    average: float


class Best(NamedTuple):
    cost: float
    actions: Sequence[int]


@dataclass(frozen=True)
class Episode:
    """What a job returns for each key. Hand it on as it is: some are bad on purpose."""

    cost: float
    actions: Sequence[int]
    observations: Sequence[bytes]
    """One per action."""


class Job(Protocol):
    """A function that any process can import, for the framework to call in a worker."""

    def __call__(
        self,
        item: bytes,
        policy: bytes | None,
        *,
        stats: Mapping[str, Stat] | None = None,
        run: Callable[[Sequence[str]], bytes] | None = None,
    ) -> Mapping[str, Episode]:
        """`item` is the content of its file. Without a policy, this gives the heuristic's costs.

        With `stats`, pass the item's stats as the framework gave them to the job. With `children`,
        pass the framework's way to run a command and get its standard output.
        """
        ...


@dataclass(frozen=True)
class Corpus:
    """A folder in MLGO's format."""

    folder: Path
    names: Sequence[str]

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.bc"


@dataclass(frozen=True, kw_only=True)
class Config:
    """A field keeps its default unless the adapter declares the capability in brackets."""

    workers: int
    round_size: int
    """The number of items per round. Without [corpus], it is the size of the corpus."""
    sampler: Literal["default", "epoch"] | tuple[str, ...] = "default"
    """[epoch] "epoch" samples without replacement. [sampler] Always yield a tuple's names."""
    seed: int | None = None
    """[corpus]"""
    deadline: float | None = None
    """[deadline] Seconds after which a round ends."""
    thresholds: Sequence[tuple[float, float]] = ()
    """[quorum] A round ends at any of these: (share of jobs finished, share of the deadline).
    The second is 0 without [timed_quorum]."""
    job_timeout: float | None = None
    """[timeout]"""
    decay: float = 0.8
    """[stats] The weight of the old average."""
    resume_from: Path | None = None
    """[resume] A folder that `save_state` has filled."""


@dataclass(frozen=True)
class Trajectory:
    actions: Sequence[int]
    observations: Sequence[bytes]
    rewards: Sequence[float] = ()
    """[stats] The training reward of each step."""


@dataclass(frozen=True, kw_only=True)
class Monitor:
    """The framework's own figures. Count nothing in the adapter."""

    successes: int
    """The number of items that succeeded, however many trajectories each has."""
    steps: int
    unsuccessful: int = 0
    """The number of items that the framework counts as failed, timed out or cancelled."""
    mean_reward: float | None = None
    """[stats] The mean of the rewards that it reports."""


@dataclass(frozen=True)
class Round:
    trajectories: Sequence[Trajectory]
    failures: Sequence[str] = ()
    """The text of each of the framework's failure records, with the item's name if it has it."""
    monitor: Monitor | None = None
    """[monitor]"""


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where sound collectors differ. The target is checked against what it declares here."""

    grace: float = 0.5
    """The seconds that the collector may take to act on a deadline, a threshold or a timeout."""
    inline_when_alone: bool = False
    """Asked for one worker, it runs the jobs in the caller's own thread."""


class Collector(Part):
    """The framework's collector. Translate each call, and repair nothing."""

    @abstractmethod
    def collect(self, policy: bytes) -> Any:
        """Run a round, and return the framework's own result, uncopied."""

    @abstractmethod
    def read(self, collected: Any) -> Round:
        """Translate what `collect` returned. This may be called again, even after `close`."""

    @abstractmethod
    def close(self) -> None:
        """End it in the framework's way."""

    @needed_for("stats")
    def stats(self) -> Table[Stat]:
        raise NotImplementedError

    @needed_for("best")
    def best(self) -> Table[Best]:
        raise NotImplementedError

    @needed_for("best")
    def save_best(self, path: Path) -> None:
        raise NotImplementedError

    @needed_for("resume")
    def save_state(self, folder: Path) -> None:
        """Save the stats, and with [best] those records, over any that this folder holds."""
        raise NotImplementedError


class CollectorAdapter(Adapter):
    component = "collector"
    conventions: Conventions = Conventions()

    @abstractmethod
    def open(self, job: Job, corpus: Corpus, config: Config) -> Collector:
        """Return once the workers are ready."""

    @needed_for("best")
    def load_best(self, paths: Sequence[Path]) -> Table[Best]:
        """Load the first of these files of `save_best`, and merge the others into it in turn."""
        raise NotImplementedError

    def score(self, cost: float, baseline: float) -> float:
        """The framework's documented reward. The default is MLGO's."""
        return 1 - (cost + 0.01) / (baseline + 0.01)

    def average(self, before: float, cost: float, decay: float, count: int) -> float:
        """The framework's documented average, of which this is the `count`th cost, from 1."""
        return decay * before + (1 - decay) * cost
