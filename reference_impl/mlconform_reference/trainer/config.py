"""The settings that every task shares. Where the Model Garden has one, it has the same key."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from mlconform_reference._config.section import Section, null_means
from mlconform_reference.trainer.optimizers import OptimizerConfig


class RuntimeConfig(Section):
    distribution_strategy: Literal["one_device", "mirrored", "multi_worker_mirrored", "tpu"] = (
        "mirrored"
    )
    num_gpus: NonNegativeInt | None = None
    """None takes all that are there, and 0 the CPU."""
    num_cpus: PositiveInt = 1
    """The logical CPUs to mirror over, where no GPU is used."""
    tpu: str | None = None
    num_tpus: PositiveInt | None = None
    """How many of its cores to use. None takes all."""
    mixed_precision_dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], null_means("float32")
    ] = "float32"
    initial_loss_scale: float | None = Field(default=None, ge=1, le=2.0**126)
    """None is 2**15 in float16, and no loss scaling otherwise."""
    enable_xla: bool = False
    allow_open_ports: bool = False
    """Start a cluster on loopback even though other machines can reach its ports."""

    @property
    def first_loss_scale(self) -> float | None:
        usual = 2.0**15 if self.mixed_precision_dtype == "float16" else None
        return self.initial_loss_scale or usual

    @property
    def is_on_tpu(self) -> bool:
        return bool(self.tpu) or self.distribution_strategy == "tpu"


class TrainerConfig(Section):
    optimizer_config: OptimizerConfig = OptimizerConfig()
    seed: int = Field(default=0, ge=0, lt=2**31)
    train_steps: NonNegativeInt = 0
    train_epochs: PositiveInt | None = None
    """Replaces `train_steps` with the whole updates in so many passes over the records."""
    accumulation_steps: PositiveInt = 1
    steps_per_loop: PositiveInt = 20
    summary_interval: PositiveInt = 500
    checkpoint_interval: PositiveInt = 500
    max_to_keep: PositiveInt | None = 5
    async_checkpointing: bool = False
    validation_interval: PositiveInt = 500
    validation_interval_unit: Literal["updates", "batches"] = "updates"
    validation_steps: int = -1
    continuous_eval_timeout: NonNegativeFloat = 3600
    best_checkpoint_export_subdir: str = ""
    best_checkpoint_eval_metric: str = ""
    best_checkpoint_metric_comp: Literal["higher", "lower"] | None = None
    """None is lower for a loss, and higher for the other metrics."""

    @field_validator("validation_steps")
    @classmethod
    def _check_validation_steps(cls, steps: int) -> int:
        if steps < 1 and steps != -1:
            raise ValueError("give a number of batches, or -1 for all")
        return steps

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if bool(self.best_checkpoint_export_subdir) != bool(self.best_checkpoint_eval_metric):
            raise ValueError(
                "set both best_checkpoint_export_subdir and best_checkpoint_eval_metric, or neither"
            )
        return self


class DataConfig(Section):
    input_path: str | list[str] = ""
    global_batch_size: PositiveInt = 32
    shuffle_buffer_size: NonNegativeInt = 256
    """0 turns off the shuffle of both files and records. Evaluation never shuffles."""
    cycle_length: Annotated[PositiveInt, null_means(8)] = 8
    """How many files are read, and mixed, at a time."""


class Losses(Section):
    l2_weight_decay: NonNegativeFloat = 0.0


class Evaluation(Section):
    top_k: PositiveInt = 20


class TaskConfig(Section):
    model: Section = Section()
    """Saved in each checkpoint, which then refuses to load under other values."""
    train_data: DataConfig = DataConfig()
    validation_data: DataConfig = DataConfig()
    losses: Losses = Losses()
    evaluation: Evaluation = Evaluation()
    gradient_clip_norm: NonNegativeFloat = 0.0
