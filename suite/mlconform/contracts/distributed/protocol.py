"""What an adapter implements, and what it tells the suite from inside each rank."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from mlconform.checking import Adapter, Arrays, Device, needed_for
from mlconform.contracts.distributed.job import Job, Layout

ShortWindow = Literal["updated", "carried"]
Remainder = Literal["padded", "dropped", "exact"]


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where sound frameworks differ. Each is checked against what it declares."""

    short_window: ShortWindow = "updated"
    """Whether an epoch's last few micro-batches make an update, or count towards the next."""
    remainder: Remainder = "padded"
    """What becomes of rows that do not divide among the ranks' batches."""
    average_copies_first: bool = False
    """Whether the first update of an average is a copy. Otherwise it starts from the model."""


class Observer(Protocol):
    """Any of these may raise, or end the process. Let that pass through the framework."""

    def updated(self, read_weights: Callable[[], Arrays]) -> None:
        """Call this on every rank after each update, also a skipped one, and before any save.

        `read_weights` gives the model's whole tensors as this rank sees them, under their plain
        names. It may be a collective: the suite calls it on all ranks or on none.
        """

    def reported(self, loss: float) -> None:
        """Pass on the training loss that the framework logs for the last update."""

    def averaged(self, loss: float, read_weights: Callable[[], Arrays]) -> None:
        """Call this on every rank after each epoch, while a model holds the average.

        `loss` is that model's mean loss on all of `job.validation`, from a forward pass.
        """

    def forward(self, rows: Sequence[int], draw: float) -> bool:
        """The probe calls this for each training batch, with a number drawn as dropout would.

        If the answer is true, one element of the branch's gradient must become infinite.
        """

    def backward(self, gradient: float) -> None:
        """The probe calls this with the gradient that reaches its summed loss."""


@dataclass(frozen=True, kw_only=True)
class Trained:
    """One rank's answer."""

    weights: Arrays
    """As `read_weights` would give them."""
    devices: Collection[str] = ("cpu",)
    """Where the model's tensors are: "cpu" or "gpu"."""
    evaluation: float | None = None
    """On rank 0, the mean loss per target that the framework reports for `job.validation`."""
    consolidated: Arrays | None = None
    """On rank 0, with `job.consolidate`: what the framework put together, under its own names."""


class DistributedAdapter(Adapter):
    """Its `capabilities` name its layouts too. It needs at least one."""

    component = "distributed"
    conventions = Conventions()
    gpu_only: Collection[Layout] = ()
    """Those of its layouts that the framework refuses on the CPU."""

    @abstractmethod
    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        """Do what a user's script does in one rank. All ranks share `folder`.

        The process is new, and has the environment that torchrun would give it.
        """

    @needed_for("fully_sharded")
    def held_bytes(self) -> int:
        """The size of all tensors that this process holds now. It is called inside `updated`."""
        raise NotImplementedError

    def device_count(self, device: Device) -> int:
        """How many of these accelerators there are. A job needs one for each rank."""
        return 0
