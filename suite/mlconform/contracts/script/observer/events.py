"""What the observer is told to do, and what it records. A digest is an integer."""

from __future__ import annotations

from dataclasses import dataclass, field

PLAN_VARIABLE = "MLCONFORM_OBSERVER"


@dataclass
class Plan:
    traces: str
    """The folder in which each process writes its events, as lines of JSON."""
    root: str
    """The run's own files: `{out}`, and the stand-in for the working directory."""
    writable: list[str]
    seed: int
    steps: int | None = None
    """Stop before the update after these. With None, stop once there is enough to judge."""
    fatal_write: list[int] | None = None
    """A rank, a step, and which of that step's writes the rank dies in."""


@dataclass
class Event:
    step: int = field(init=False, default=0)
    """The updates so far. Those of several optimisers, one after the other, count as one."""
    line: str = field(init=False, default="")
    """The user's file and line."""


@dataclass
class TorchImported(Event):
    pass


@dataclass
class Model(Event):
    """A module that the script calls itself, before its first pass."""

    model: int
    layers: list[str]
    """Those that behave differently in training mode."""


@dataclass
class Pass(Event):
    """A forward pass of a model."""

    number: int
    model: int
    optimizers: list[int]
    """Those that hold some of its parameters."""
    site: int
    """A digest of the call stack."""
    evaluators: list[str]
    """The functions on that stack whose names sound like an evaluation."""
    has_graph: bool
    is_checkpointed: bool
    inputs: int | None
    inputs_need_gradients: bool
    modes: str
    """For each of the model's `layers`, 1 in training mode and 0 if not."""
    trainable: int
    statistics: int
    """A digest of the running statistics before the pass."""
    random: int
    """A digest of torch's generators before the pass."""
    random_after: int
    dropout: str
    """A layer whose dropout was on, if any."""
    moved_statistics: str
    """A layer whose running statistics changed, if any."""
    parallelism: str
    """"replicated", "sharded" or "tensor", if a wrapper of torch's says so."""

    @property
    def has_drawn(self) -> bool:
        return self.random != self.random_after


@dataclass
class Reached(Event):
    """A gradient has arrived at the output of a pass."""

    number: int


@dataclass
class Backward(Event):
    is_finite: bool
    held: list[int]
    """The optimisers whose parameters had a gradient before it."""
    changed: list[int]


@dataclass
class Zeroed(Event):
    optimizers: list[int]
    """Those that lost a gradient by it."""


@dataclass
class Clipped(Event):
    optimizers: list[int]
    """Those with a gradient among the clipped ones."""
    limit: float
    is_scaled: bool


@dataclass
class Before(Event):
    """An optimiser's weights and state, as it is about to update them."""

    optimizer: int
    weights: int
    state: int
    rank: int
    ranks: int


@dataclass
class Update(Event):
    optimizer: int
    inner: list[int]
    """The optimisers that this one has called."""
    rivals: list[int]
    """Other optimisers of the same parameters."""
    made_at: str
    weights: int
    state: int
    shapes: int
    is_sharded: bool
    is_finite: bool
    has_gradient: bool
    is_skipped: bool
    swaps_weights: bool
    """It has an `eval` method, as schedule-free optimisers do."""
    rates: list[float]
    scale: float | None
    strays: list[str]
    """The shapes of its parameters that get no gradient and are in no module."""
    orphans: dict[str, int]
    """Digests of some parameters that have a gradient and no optimiser, by name."""


@dataclass
class SchedulerMade(Event):
    scheduler: int
    optimizers: list[int]
    must_advance: bool
    """False if its steps cannot be seen, or come with evaluations."""


@dataclass
class SchedulerStep(Event):
    scheduler: int
    optimizers: list[int]
    has_argument: bool


@dataclass
class Batch(Event):
    loader: int
    position: int
    """From 0 in each epoch."""
    rows: int | None
    """A digest of the sampler's indices."""
    tensors: list[int | None]
    is_shuffled: bool
    workers: int


@dataclass
class Seeded(Event):
    seed: int


@dataclass
class RandomRestored(Event):
    pass


@dataclass
class Write(Event):
    """A file of the run's own is about to be written from its start, or renamed into place."""

    path: str
    source: str | None
    is_checkpoint: bool
    is_in_background: bool
    is_fatal: bool


@dataclass
class Read(Event):
    path: str


@dataclass
class Refused(Event):
    path: str


@dataclass
class Stopped(Event):
    pass


@dataclass
class Broke(Event):
    """The observer itself has raised."""

    traceback: str
