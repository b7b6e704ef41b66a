"""The video task, and the experiment with YouTube-8M's settings."""

import tensorflow as tf

from mlconform_reference.trainer.config import TrainerConfig
from mlconform_reference.trainer.input_files import match_files
from mlconform_reference.trainer.task import Batch, Experiment, Outputs, Source, Split, Task
from mlconform_reference.trainer.video.config import VideoTaskConfig
from mlconform_reference.trainer.video.dbof import Dbof
from mlconform_reference.trainer.video.layers import Pass, Weights
from mlconform_reference.trainer.video.records import VideoRecords, dequantize

_EPSILON = 1e-7
# The public training set, in batches of 1024.
_STEPS_PER_EPOCH = 3_888_919 // 1024
_WARMUP_STEPS = 500


class VideoExperiment(Experiment):
    task: VideoTaskConfig = VideoTaskConfig()
    trainer: TrainerConfig = TrainerConfig.model_validate(
        {
            "train_steps": 100 * _STEPS_PER_EPOCH,
            "optimizer_config": {
                "optimizer": {"type": "adam"},
                "learning_rate": {
                    "type": "exponential",
                    "exponential": {
                        "initial_learning_rate": 2e-4,
                        "decay_steps": int(1.5 * _STEPS_PER_EPOCH),
                        "offset": _WARMUP_STEPS,
                    },
                },
                "warmup": {"linear": {"warmup_steps": _WARMUP_STEPS}},
            },
        }
    )

    def build_task(self) -> "VideoTask":
        return VideoTask(self)


class VideoTask(Task):
    def __init__(self, config: VideoExperiment) -> None:
        self._config = config.task
        data = config.task.train_data
        dtype = config.runtime.mixed_precision_dtype
        weights = Weights(config.task.model, dtype, config.trainer.seed)
        self._model = Dbof(weights, sum(data.feature_sizes), data.num_classes)
        self.variables = weights.variables
        self.penalised = [
            name
            for name in self.variables
            if name.endswith(".kernel") and name != "input_gate.kernel"
        ]

    def source(self, split: Split) -> Source:
        data = getattr(self._config, split)
        return VideoRecords(match_files(data.input_path, f"task.{split}.input_path"), data)

    def forward(self, batch: Batch, training: bool, seed: tf.Tensor) -> Outputs:
        features = dequantize(batch["frames"], batch["lengths"])
        return self.classify(features, batch["lengths"], batch["labels"], training)

    def classify(
        self, features: tf.Tensor, lengths: tf.Tensor, labels: tf.Tensor, training: bool
    ) -> Outputs:
        run = Pass(training)
        probabilities = self._model(features, lengths, run)
        clipped = tf.clip_by_value(probabilities, _EPSILON, 1 - _EPSILON)
        # Labels are 0 or 1, so one logarithm does for both terms.
        chances = tf.where(labels > 0, clipped, 1 - clipped)
        return Outputs(
            losses=-tf.reduce_sum(tf.math.log(chances + _EPSILON), axis=1),
            targets=tf.reduce_sum(tf.ones_like(labels), axis=1),
            ranking=(probabilities, labels),
            state=run.state,
        )
