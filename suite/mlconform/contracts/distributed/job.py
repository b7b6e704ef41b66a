"""What one rank is asked to train."""

from dataclasses import dataclass
from typing import Literal, get_args

from mlconform.checking import Array, Arrays, Device

Layout = Literal[
    "replicated",
    "sharded_optimizer",
    "sharded_gradients",
    "fully_sharded",
    "tensor_parallel",
    "hybrid_sharded",
    "sharded_tensor_parallel",
]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)
MESHES: tuple[Layout, ...] = ("hybrid_sharded", "sharded_tensor_parallel")
"""These always have four ranks, of which 0 and 1 are neighbours in the inner dimension."""

MASKED = -100
TIED = "embedding.weight", "output.weight"


@dataclass(frozen=True)
class Rows:
    """Examples. A row's number is its index."""

    input_ids: Array
    """int64, of the shape (rows, positions)."""
    labels: Array
    """The same, with -100 where there is no target. They are not to be shifted."""
    uses_branch: Array
    """A bool for each row."""

    def __len__(self) -> int:
        return len(self.input_ids)


@dataclass(frozen=True)
class Sgd:
    """As in torch: without dampening, and with the rate applied after the momentum."""

    momentum: float = 0.5


@dataclass(frozen=True)
class AdamW:
    """As in torch. The decay applies to every trainable tensor."""

    betas: tuple[float, float] = (0.8, 0.9)
    eps: float = 1e-3
    weight_decay: float = 0.1


@dataclass(frozen=True, kw_only=True)
class Job:
    """A setting leaves its default only if the adapter declares the capability for it."""

    layout: Layout
    ranks: int
    rank: int = 0
    device: Device
    weights: Arrays
    """Those that this rank builds its model with, in float32. Ranks may be given different ones."""
    train: Rows
    """All rows, of all ranks."""
    validation: Rows | None = None
    """To evaluate after the last update, or with `average` after each epoch."""
    batch_size: int = 2
    """Of one micro-batch on one rank."""
    epochs: int = 1
    optimizer: Sgd | AdamW = Sgd()
    rate: float = 0.1
    schedule: tuple[float, ...] = ()
    """A factor of `rate` for each update, from the first. The last one holds for ever.

    No job has both a schedule and a skipped update.
    """
    accumulate: int = 1
    defer_sync: bool = False
    """Reduce the gradients only once per update, as with DDP's `no_sync`."""
    clip: float | None = None
    """The largest L2 norm of the whole gradient."""
    loss_scale: float | None = None
    """The first value of a dynamic loss scale. The probe still computes in float32."""
    has_unused_parameters: bool = False
    """Some batches do not use the branch. Tell the framework so, if its manual asks for that."""
    seed: int = 0
    """What the user seeds this rank with. It is the same on all ranks, except in DIST-11."""
    is_seeded: bool = True
    """If not, the user calls no function that seeds. A sampler may still take `shuffle_seed`."""
    shuffle_seed: int | None = None
    """Set if the rows are to be shuffled. It is the same on all ranks."""
    stream: bool = False
    """Give the framework an iterable without a length."""
    loader_workers: int = 0
    """Processes that load each rank's data."""
    save_every: int | None = None
    """Resume from the folder's newest checkpoint, if there is one, and save every so many updates.

    Without the capability `resume_data`, those are ends of epochs. Further saves do no harm,
    and old checkpoints may be deleted. On other ranks or in another layout, a resume may go on
    with any rows, or raise.
    """
    async_save: bool = False
    """Write in the background, and wait for that before returning."""
    save_on_signal: bool = False
    """At SIGTERM, save and exit."""
    consolidate: bool = False
    """Have the framework put the trained weights together, as for an export."""
    average: float | None = None
    """The decay of a moving average, which is updated after every update."""

    @property
    def tensor_ranks(self) -> int:
        """How many neighbouring ranks work on the same batch."""
        return {"tensor_parallel": self.ranks, "sharded_tensor_parallel": 2}.get(self.layout, 1)

    @property
    def data_ranks(self) -> int:
        """Into how many shares the rows are split."""
        return self.ranks // self.tensor_ranks

    @property
    def data_rank(self) -> int:
        return self.rank // self.tensor_ranks

    @property
    def batches_per_epoch(self) -> int:
        """On each rank, if the last ones are filled up."""
        return -(-len(self.train) // (self.batch_size * self.data_ranks))

    @property
    def steps(self) -> int:
        """The updates of all epochs, for a framework that counts no epochs of a stream."""
        return self.epochs * -(-self.batches_per_epoch // self.accumulate)

    def factor_at(self, update: int) -> float:
        """The schedule's, after so many updates."""
        return self.schedule[min(update, len(self.schedule) - 1)] if self.schedule else 1.0
