"""What an EMA adapter implements, and the plain data that crosses to it.

Arrays have the tensor's own dtype, except that bfloat16 values travel as float32.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, TypeVar

from mlconform.checking import Adapter, Array, Arrays, Device, Part, needed_for

Role = Literal["parameter", "frozen", "buffer"]
Layout = Literal["contiguous", "transposed", "channels_last", "strided"]
Wrapper = Literal["data_parallel", "ddp", "compile"]
Network = Literal["mixed", "weight_norm", "spectral_norm", "spectral_norm_hook"]
Clock = Literal["step", "batch", "epoch"]
Policy = Literal["averaged", "copied", "kept", "untracked"]
"""`kept` is left at its first value; `untracked` is no part of the average."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """One tensor of a model. Dots in the name stand for submodules."""

    name: str
    values: Array
    dtype: str = "float32"
    role: Role = "parameter"
    tied_to: str | None = None
    """The name of an earlier tensor, of which this is a second name."""
    layout: Layout = "contiguous"


@dataclass(frozen=True)
class Schedule:
    """What the user asks for. `EmaAdapter.decay_at` says what the framework makes of it."""

    decay: float
    interval: int = 1
    """Update on one call in this many. Above 1 only with the capability `interval`."""
    delay: int = 0
    """Start after this many calls. Above 0 only with the capability `delay`."""


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """The choices on which sound implementations differ."""

    start: Literal["weights", "zeros"] | None = "weights"
    """The average before the first update. With None, it is not read until then."""
    frozen: Policy = "averaged"
    float_buffers: Policy = "untracked"
    other_buffers: Policy = "untracked"
    rounding: Literal["nearest", "stochastic"] = "nearest"
    """How an update of half-precision weights is rounded."""
    debiased: bool = False
    """Whether the average is divided by `1 - decay**t` when read, which magnifies rounding."""
    clock: Clock = "step"
    """When the training loop updates: per optimiser step, per (micro-)batch or per epoch."""
    write_back_every: int | None = None
    """The average overwrites the live weights after every so many calls."""
    write_back_at_end: bool = False
    """The average overwrites the live weights when training ends."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """Train `Linear(2, 1)` with SGD, in float32, with the EMA hook on.

    The parameters are named `weight`, of shape (1, 2), and `bias`, of shape (1,). Each sample is
    one batch, taken in order, and its loss is the first element of the output.
    """

    schedule: Schedule
    device: Device
    folder: Path
    """Exists, and is this run's to write to. With `state`, leave the last epoch's checkpoint."""
    samples: Array
    """Of shape (batches, 5, 2)."""
    epochs: int
    """The number to reach, counting those before a resume."""
    weight: float = 2.0
    bias: float = 1.0
    learning_rate: float = 1.0
    momentum: float = 0.0
    accumulate: int = 1
    """Step on the mean gradient of this many batches. It divides their number."""
    skip_nonfinite: bool = False
    """Some samples are NaN, and the framework's own option must skip those steps."""
    resume: bool = False
    """Continue from the checkpoint that an earlier job left in `folder`."""
    validate: bool = False
    """After each epoch, validate on any data with the average swapped in."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Trained:
    live: Arrays
    """The weights when the last epoch ends."""
    average: Arrays
    final: Arrays | None = None
    """The weights once training has returned, if `live` was read earlier than that."""
    devices: Collection[str] = ("cpu",)
    """Where the model really trained."""
    validated: Arrays | None = None
    """With `Job.validate`, the weights that the model had during the last validation."""


class Model(Part):
    """The live model. It is not under test, so an exception here is the adapter's error."""

    @abstractmethod
    def read(self) -> Arrays:
        """The values under every name."""

    @abstractmethod
    def write(self, values: Arrays) -> None:
        """Change the named tensors in place, as an optimiser does."""

    @abstractmethod
    def devices(self) -> Collection[str]:
        """Where the tensors really are: `cpu`, `gpu`, `tpu` or anything else."""

    def training_state(self) -> Arrays:
        """What else training depends on, such as gradients and modes, under any names."""
        return {}

    def lost_to_the_optimizer(self) -> Collection[str]:
        """The parameters that were made trainable, and have since been replaced, frozen or cast."""
        return ()

    def add_network(self, network: Network) -> Sequence[Tensor] | None:
        """Add real layers for `predict`, and describe their tensors. None if there are no such."""
        return None

    def predict(self, inputs: Array, *, training: bool) -> Array:
        """Run the network on rows of 4 numbers, in this mode, and leave the modes as they were."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what the model holds."""

    @needed_for("buffers")
    def rebind(self, values: Arrays) -> None:
        """Replace the named buffers with new tensors, as `self.mean = ...` does."""
        raise NotImplementedError

    @needed_for("autograd")
    def in_graph(self) -> bool:
        """Whether anything keeps an autograd graph that reaches a parameter."""
        raise NotImplementedError

    @needed_for("wrappers")
    def wrap(self, wrapper: Wrapper) -> None:
        """From now on, hand the framework the model inside this wrapper."""
        raise NotImplementedError

    @needed_for("restructure")
    def restructure(self, tensors: Sequence[Tensor]) -> None:
        """Give this same model these tensors, keeping those whose name and shape stay.

        A parameter that is kept is frozen or unfrozen as its role says.
        """
        raise NotImplementedError


class Average(Part):
    """The code under test, attached to one model. Translate each call, and repair nothing."""

    @abstractmethod
    def update(self) -> None:
        """Make one call, as after an optimiser step."""

    @abstractmethod
    def read(self) -> Arrays:
        """The average as a user reads it, by the model's names. A tied tensor needs one name."""

    @abstractmethod
    def devices(self) -> Collection[str]:
        """Where the average really is."""

    @needed_for("jump")
    def jump(self, calls: int) -> None:
        """Set the counter as if `calls` calls had been made, and leave the average alone."""
        raise NotImplementedError

    @needed_for("state")
    def save(self, folder: Path) -> None:
        """Write the state into an empty folder, in the framework's own way."""
        raise NotImplementedError

    @needed_for("state")
    def load(self, folder: Path) -> None:
        """Read what `save` wrote. This may change the live weights too."""
        raise NotImplementedError

    @needed_for("swap")
    def evaluate(self, function: Callable[[], None]) -> None:
        """Call `function` once, while the framework has the average in the live model."""
        raise NotImplementedError

    @needed_for("averaged_model")
    def predict(self, inputs: Array) -> Array:
        """Run the framework's averaged copy of the model, as its manual says to for evaluation."""
        raise NotImplementedError


_Model = TypeVar("_Model", bound=Model)


class EmaAdapter(Adapter, Generic[_Model]):
    component = "ema"
    conventions: Conventions = Conventions()

    @abstractmethod
    def model(self, tensors: Sequence[Tensor], device: Device) -> _Model:
        """Build a live model of these tensors, in this order, on `device`."""

    @abstractmethod
    def average(self, model: _Model, schedule: Schedule) -> Average:
        """Attach the framework's EMA to `model`, on the model's device."""

    def decay_at(self, call: int, schedule: Schedule) -> float | None:
        """The decay of the `call`-th call, counted from 1. 0 is a copy, and None a skip."""
        return schedule.decay

    @needed_for("loop")
    def train(self, job: Job) -> Trained:
        """Run the job in the framework's own training loop."""
        raise NotImplementedError
