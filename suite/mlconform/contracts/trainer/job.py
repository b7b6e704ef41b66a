"""The probe problem, in plain data.

The model is `logits = dropout(inputs) @ kernel + bias`. Each label is a target, and the loss is
the binary cross-entropy of the logits, as a mean over the targets that the mask keeps.

The token model is `logits = (embedding[inputs] + positions) @ embedding.T + bias`, with a softmax
cross-entropy. Its input and output layers share `embedding`, and `positions` is a buffer: it is
saved with the model, and never trained.
"""

from dataclasses import dataclass
from typing import Literal

from mlconform.checking import Array, Arrays, Device


@dataclass(frozen=True, eq=False)
class Examples:
    """All in float32. For the token model, all are [examples, length], and ids are int64."""

    inputs: Array
    """[examples, features]"""
    labels: Array
    """[examples, classes], of 0 and 1. For the token model, the id due at each position."""
    mask: Array
    """Like `labels`. It has a 0 only for an adapter with `masked_loss`."""

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class Sgd:
    momentum: float = 0.0
    """Plain momentum, not Nesterov's. A job with it has no schedule."""


@dataclass(frozen=True)
class Adam:
    beta_1: float = 0.8
    beta_2: float = 0.95
    epsilon: float = 1e-12
    """So small that its place in the formula does not matter."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Job:
    """A field keeps its default unless the adapter declares the capability in its brackets."""

    weights: Arrays
    """The initial `kernel`, [features, classes], and `bias`, [classes]. The token model has
    `embedding`, [classes, features], `positions`, [length, features], and `bias`."""
    train: Examples
    """Read in order, epoch after epoch."""
    validation: Examples
    steps: int
    """The number of updates to reach, those of earlier runs in the folder included."""
    batch_size: int
    """The size of one micro-batch, summed over all replicas."""
    validation_batch_size: int
    device: Device
    optimizer: Sgd | Adam = Sgd()
    rate: float = 0.5
    seed: int = 0
    """For the shuffle and the dropout."""
    steps_per_loop: int = 1
    """Updates per call of the inner loop, if there is one. Each interval is a multiple of it."""
    log_every: int | None = None
    """Report the loss at least at these intervals. None leaves that to the adapter."""
    schedule: tuple[float, ...] = ()
    """[schedule] The rate of each update, replacing `rate`. It has more entries than `steps`."""
    l2: float = 0.0
    """[l2] The loss gains `l2 / 2` times the sum of the squared weights."""
    clip: float | None = None
    """[clip] The most that the norm of all gradients together may be."""
    accumulate: int = 1
    """[accumulate] Batches per update."""
    shuffle_buffer: int = 0
    """[shuffle] 0 is no shuffle. A framework may ignore the size, and shuffle everything."""
    dropout: float = 0.0
    """[dropout] The share of the inputs that training drops."""
    save_every: int | None = None
    """[checkpoint] With None, the adapter may save or not, and the folder is empty."""
    keep: int | None = None
    """[rotation] How many checkpoints to keep. None keeps all, where the framework can."""
    evaluate_every: int | None = None
    """[evaluate] Evaluate on `validation` at these intervals."""
    keep_best: bool = False
    """[best] Keep the weights with the lowest validation loss."""
    replicas: int = 1
    """[replicas] 1 or 2."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """[mixed_precision]"""
    model: Literal["linear", "tokens"] = "linear"
    """[token_model] A job with tokens has no dropout and no `l2`, and needs no ranking metrics."""
    weight_decay: float = 0.0
    """[adamw] With `Adam` only. Each update first takes `rate * weight_decay` of every trained
    weight but the bias."""
    warmup: int = 0
    """[warmup] The rate rises linearly to `rate` over so many updates. There is no schedule."""
    loss_scale: float | None = None
    """[loss_scaling] Scale the loss dynamically, from this factor. The model stays in float32."""
    static_loss_scale: float | None = None
    """[static_loss_scaling] Scale the loss by this fixed factor. If `loss_scale` is set too, give
    the framework both."""
    bias_factor: float = 1.0
    """[group_rates] The bias is a parameter group whose rate is so many times the others'."""
    epochs: int | None = None
    """[epochs] Tell the framework this, and not `steps`, which is what they must amount to."""
    iterable: bool = False
    """[iterable] Give both datasets as iterables without a length. No shuffle, and one replica."""
    evaluate_every_batches: int | None = None
    """[evaluate_mid_window] In place of `evaluate_every`, an interval in micro-batches."""
    async_save: bool = False
    """[async_save] Write the checkpoints in the background."""

    @property
    def features(self) -> int:
        if self.model == "tokens":
            return int(self.weights["embedding"].shape[1])
        return int(self.weights["kernel"].shape[0])

    @property
    def classes(self) -> int:
        return len(self.weights["bias"])

    def rate_at(self, update: int) -> float:
        """Counted from 0, where a warm-up has the rate 0. A schedule's last rate holds."""
        if update < self.warmup:
            return self.rate * update / self.warmup
        return self.schedule[min(update, len(self.schedule) - 1)] if self.schedule else self.rate
