"""A config-driven trainer on TensorFlow, with YouTube-8M's video task."""

from mlconform_reference.trainer.checkpoint_file import Checkpoint, read_checkpoint
from mlconform_reference.trainer.checkpoints import list_checkpoints
from mlconform_reference.trainer.cli import main
from mlconform_reference.trainer.config import DataConfig, TaskConfig
from mlconform_reference.trainer.config_files import load_config
from mlconform_reference.trainer.driver import Result, run_experiment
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
from mlconform_reference.trainer.section import Section
from mlconform_reference.trainer.task import (
    Experiment,
    Outputs,
    Source,
    Task,
    require_valid,
)
from mlconform_reference.trainer.video.task import VideoExperiment

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "ConfigError",
    "DataConfig",
    "DataError",
    "Evaluator",
    "Experiment",
    "NonFiniteError",
    "Outputs",
    "ProbeExperiment",
    "Result",
    "Section",
    "Source",
    "Task",
    "TaskConfig",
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
