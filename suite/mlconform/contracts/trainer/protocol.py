"""What a trainer adapter implements."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mlconform.checking import Adapter, Arrays, Device, needed_for
from mlconform.contracts.trainer.job import Job
from mlconform.contracts.trainer.video import (
    Classified,
    Decoded,
    Sampling,
    VideoBatch,
    VideoJob,
    VideoModel,
)

Metrics = Mapping[str, float]
"""`loss`, and with the capability `ranking` also `hit_at_one`, `perr`, `map` and `gap`."""
Settings = Mapping[str, object]
"""Values by the framework's dotted keys."""

ReportedLoss = Literal["last", "window", "running"]
Remainder = Literal["kept", "dropped", "carried"]
ShortWindow = Literal["carried", "averaged", "scaled", "dropped"]
GateNorm = Literal["before_sigmoid", "after_sigmoid"]


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where sound trainers differ. The target is checked against what it declares here."""

    reported_loss: ReportedLoss = "last"
    """The last update's or batch's loss, the mean since the last report, or the run's mean."""
    remainder: Remainder = "kept"
    """An epoch's last examples make a short batch, are left out, or start the next batch."""
    short_window: ShortWindow = "carried"
    """An epoch's last micro-batches start the next window, make an update with their mean or
    with their sum over the full window's size, or are left out."""
    shuffle_crosses_epochs: bool = False
    """The buffer is refilled from the next epoch before it is empty."""
    bias_penalised: bool = False
    gate_norm: GateNorm = "before_sigmoid"
    """Where a context gate has its batch norm."""
    output_gate_penalised: bool = True
    warmup_starts_at_zero: bool = True
    """If not, a warm-up is one update ahead: its first rate is `rate / warmup`."""
    adam_counts_skips: bool = False
    """Its bias correction counts the updates that loss scaling has skipped."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Trained:
    step: int
    """The framework's own count of updates."""
    weights: Arrays
    losses: Mapping[int, float]
    """As the framework reported them in this run, by the number of updates done."""
    devices: Collection[str]
    """Where the weights really are, such as {"cpu"}."""
    evaluations: Mapping[int, Metrics] = field(default_factory=dict)
    """The evaluations of this run, by the number of updates done."""
    replicas: int = 1
    """How many replicas really ran."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluated:
    results: Sequence[Metrics]
    """The metrics of each evaluation, in order."""
    weights: Arrays
    """The weights after the last evaluation."""
    devices: Collection[str] = ("cpu",)
    """Where the weights really are."""
    replicas: int = 1


class TrainerAdapter(Adapter):
    """Each call builds a new model and trainer. Only `folder` carries anything between calls."""

    component = "trainer"
    conventions: Conventions = Conventions()

    @abstractmethod
    def train(self, job: Job, folder: Path) -> Trained:
        """Train until `job.steps`. With `checkpoint`, resume from what is in the folder."""

    @needed_for("checkpoint")
    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        """The weights in each checkpoint that a run could resume from, by step."""
        raise NotImplementedError

    @needed_for("best")
    def best(self, job: Job, folder: Path) -> Arrays:
        """The weights that the framework keeps as the best."""
        raise NotImplementedError

    @needed_for("evaluate")
    def evaluate(self, job: Job, times: int) -> Evaluated:
        """Evaluate `job.weights` on all of `job.validation`, so many times with one trainer."""
        raise NotImplementedError

    @needed_for("eval_from_checkpoint")
    def evaluate_checkpoint(self, job: Job, folder: Path) -> Metrics:
        """Run the framework's evaluation of a folder, which finds the checkpoint by itself."""
        raise NotImplementedError

    @needed_for("config")
    def config_keys(self) -> Mapping[str, str]:
        """The framework's dotted keys for `steps`, the constant `rate` and SGD's `momentum`."""
        raise NotImplementedError

    @needed_for("config")
    def train_configured(
        self, job: Job, folder: Path, files: Sequence[Settings], overrides: Settings
    ) -> Trained:
        """With the job as the defaults, each of `files` as a config file, and the overrides."""
        raise NotImplementedError

    @needed_for("config")
    def train_recorded(self, job: Job, folder: Path, earlier: Path) -> Trained:
        """With the config that was recorded in `earlier`. The job gives weights and data only."""
        raise NotImplementedError

    @needed_for("video_model")
    def classify(
        self, model: VideoModel, weights: Arrays, batch: VideoBatch, training: bool, device: Device
    ) -> Classified:
        """One forward pass. `weights` may hold more than the model uses."""
        raise NotImplementedError

    @needed_for("records")
    def read_records(self, pattern: str, sampling: Sampling) -> Iterable[Decoded]:
        """One pass of the training input, unshuffled, over a path or a glob."""
        raise NotImplementedError

    @needed_for("video_model", "records")
    def train_videos(self, job: VideoJob, folder: Path) -> Mapping[int, Arrays]:
        """Train or resume, and return each checkpoint's `cluster.kernel` at the least, by step."""
        raise NotImplementedError

    @needed_for("video_model", "records")
    def evaluate_videos(self, job: VideoJob, folder: Path) -> Metrics:
        """Evaluate the folder's checkpoint for one step."""
        raise NotImplementedError


def nested(settings: Settings) -> dict[str, Any]:
    """From `{"a.b": 1}` to `{"a": {"b": 1}}`, as a config file has it."""
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree
