"""A user's own experiment, with and without mistakes."""

import enum
from pathlib import Path
from typing import Any

import pytest
from pydantic import Field

from mlconform_reference import trainer
from mlconform_reference.trainer import ConfigError, DataError, NonFiniteError
from mlconform_reference.trainer.cli import main
from trainer_runs import tf


class Points(trainer.Source):
    shards = ("points",)

    def read(self, shard):
        return tf.data.Dataset.from_tensor_slices(tf.linspace(-1.0, 1.0, 8))

    def decode(self, records, keys):
        return {"x": records}


class Line(trainer.Task):
    def __init__(self, slope=None, **outputs):
        self.variables = {"slope": tf.Variable(1.0) if slope is None else slope}
        self.outputs = outputs

    def source(self, split):
        return Points()

    def forward(self, batch, training, seed):
        errors = tf.square(self.variables["slope"] * batch["x"])
        outputs = {"losses": errors, "targets": tf.ones_like(errors)}
        return trainer.Outputs(**outputs | {k: make(errors) for k, make in self.outputs.items()})


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Line(tf.constant(1.0)), ConfigError, r"\['slope'\] is a EagerTensor"),
        (lambda: Line(tf.Variable(1)), ConfigError, r"\['slope'\] is int32"),
        (lambda: Line(losses=tf.reduce_mean), ConfigError, r"losses the shape \(\), and not"),
        (lambda: Line(targets=tf.zeros_like), DataError, "have no target"),
        (lambda: Line(ranking=lambda x: (x[:, None] * float("nan"),) * 2), NonFiniteError, "score"),
    ],
)
def test_a_mistake_in_a_task_is_named(tmp_path, build, error, message):
    class Own(trainer.Experiment):
        def build_task(self):
            return build()

    config = trainer.load_config(Own, [], "trainer.train_steps=1")
    with pytest.raises(error, match=message):
        trainer.run_experiment(config, "train_and_eval", tmp_path)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class RichTask(trainer.TaskConfig):
    sizes: tuple[int, ...] = (1, 2)
    vocabulary: Path = Path("words")
    colour: Colour = Colour.RED
    extras: dict[str, Any] = Field(default={})


class Rich(trainer.Experiment):
    task: RichTask = RichTask()

    def build_task(self):
        return Line()


def test_tuples_paths_and_enums_go_through_files(tmp_path):
    override = "task.sizes=[3],task.vocabulary=a/b,task.colour=blue,trainer.train_steps=1"
    config = trainer.load_config(Rich, [], override)

    trainer.run_experiment(config, "train", tmp_path)

    assert config.task == RichTask(sizes=(3,), vocabulary=Path("a/b"), colour=Colour.BLUE)
    assert trainer.load_config(Rich, tmp_path / "params.yaml") == config


def test_untyped_settings_are_recorded_exactly(tmp_path):
    extras = {
        "a": {0: (1, "no"), "0": "None"},
        "b.c": [float("inf"), "010", "(1, 2)", "(3"],
        "on": 1,
    }
    config = trainer.load_config(Rich, [], {"task.extras": extras, "trainer.train_steps": 1})

    trainer.run_experiment(config, "train", tmp_path)

    assert trainer.load_config(Rich, tmp_path / "params.yaml").task.extras == extras


def test_a_setting_without_a_default_is_named():
    class Needy(Rich):
        width: int

    with pytest.raises(ConfigError, match="Needy needs a valid default for width"):
        trainer.load_config(Needy)


OWN_FILE = """
from mlconform_reference import trainer
from test_trainer_own_tasks import Line

class Own(trainer.Experiment):
    def build_task(self):
        return Line()
"""


@pytest.mark.parametrize("name", ["own_experiment.py", "not-a-module.py"])
def test_an_experiment_from_a_file(tmp_path, capsys, name):
    (tmp_path / name).write_text(OWN_FILE)
    flags = ["--mode=train", f"--model_dir={tmp_path}/m", "--params_override=trainer.train_steps=1"]

    assert main([f"--experiment={tmp_path / name}:Own", *flags]) == 0
    assert (tmp_path / "m/ckpt-1.npz").exists()
    assert main([f"--experiment={tmp_path / name}:Other", *flags]) == 2
    assert "no attribute 'Other'" in capsys.readouterr().err
