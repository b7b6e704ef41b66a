"""A config-driven trainer on TensorFlow, with YouTube-8M's video task."""

from mlconform_reference._config.section import Section
from mlconform_reference.trainer.checkpoint_file import Checkpoint, read_checkpoint
from mlconform_reference.trainer.checkpoints import list_checkpoints
from mlconform_reference.trainer.cli import main
from mlconform_reference.trainer.config import (
    DataConfig,
    Losses,
    RuntimeConfig,
    TaskConfig,
    TrainerConfig,
)
from mlconform_reference.trainer.config_files import load_config
from mlconform_reference.trainer.driver import Mode, Result, run_experiment
from mlconform_reference.trainer.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    NonFiniteError,
    TrainerError,
)
from mlconform_reference.trainer.evaluation import Evaluator
from mlconform_reference.trainer.input_files import match_files
from mlconform_reference.trainer.probe import ProbeExperiment
from mlconform_reference.trainer.task import (
    Batch,
    Experiment,
    Outputs,
    Source,
    Split,
    Task,
    require_valid,
)
from mlconform_reference.trainer.video.task import VideoExperiment

__all__ = [
    "Batch",
    "Checkpoint",
    "CheckpointError",
    "ConfigError",
    "DataConfig",
    "DataError",
    "Evaluator",
    "Experiment",
    "Losses",
    "Mode",
    "NonFiniteError",
    "Outputs",
    "ProbeExperiment",
    "Result",
    "RuntimeConfig",
    "Section",
    "Source",
    "Split",
    "Task",
    "TaskConfig",
    "TrainerConfig",
    "TrainerError",
    "VideoExperiment",
    "list_checkpoints",
    "load_config",
    "main",
    "match_files",
    "read_checkpoint",
    "require_valid",
    "run_experiment",
]
