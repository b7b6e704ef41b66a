"""The command line, with the Model Garden's flags."""

import argparse
import json
import signal
import sys
import threading
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from mlconform_reference._import_paths import FORMS, import_object, is_import_path
from mlconform_reference.trainer.config_files import load_config
from mlconform_reference.trainer.driver import MODES, run_experiment
from mlconform_reference.trainer.errors import ConfigError, TrainerError
from mlconform_reference.trainer.probe import ProbeExperiment
from mlconform_reference.trainer.task import Experiment
from mlconform_reference.trainer.video.task import VideoExperiment

_EXPERIMENTS: dict[str, type[Experiment]] = {
    "yt8m_experiment": VideoExperiment,
    "probe": ProbeExperiment,
}
# Launch scripts pass these empty.
_UNUSED_FLAGS = ("gin_file", "gin_params", "tf_data_service")


def main(arguments: Sequence[str] | None = None) -> int:
    """Print the last evaluation as JSON. Return 2 for a wrong config, and 1 for a failed run."""
    flags = _parser().parse_args(arguments)
    try:
        for name in _UNUSED_FLAGS:
            if any(getattr(flags, name)):
                raise ConfigError(f"--{name} is not supported. Leave it out.")
        tpu = {"runtime.tpu": flags.tpu} if flags.tpu else {}
        experiment = _experiment(flags.experiment)
        deferred = (signal.SIGINT, signal.SIGTERM) if flags.mode.startswith("train") else ()
        with warnings.catch_warnings(), _deferring(deferred) as signals:
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            config = load_config(experiment, flags.config_file, tpu, *flags.params_override)
            result = run_experiment(
                config,
                flags.mode,
                flags.model_dir,
                progress=True,
                should_stop=lambda: bool(signals),
            )
    except TrainerError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print(
            "Interrupted. Run the same command to resume from the last checkpoint.", file=sys.stderr
        )
        return 130
    if signals or result.is_interrupted:
        print(
            f"Stopped and saved at step {result.step}. Run the same command to resume.",
            file=sys.stderr,
        )
        return 128 + (signals[0] if signals else signal.SIGTERM)
    summary = json.dumps({"step": result.step, **result.evaluations.get(result.step, {})})
    sys.stdout.write(f"{summary}\n")  # In one write, since several workers may share the output.
    return 0


@contextmanager
def _deferring(numbers: Collection[int]) -> Iterator[list[int]]:
    """The first of these signals is only noted. A second one acts as it always does."""
    noted: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in numbers if is_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def note(number: int, frame: object) -> None:
        noted.append(number)
        restore()

    for number, handler in before.items():
        if handler != signal.SIG_IGN:
            signal.signal(number, note)
    try:
        yield noted
    finally:
        restore()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m mlconform_reference.trainer",
        description="Train or evaluate an experiment.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--experiment", required=True, help=f"{', '.join(_EXPERIMENTS)} or module:Class")
    add("--mode", required=True, choices=MODES)
    add("--model_dir", required=True, help="the folder for checkpoints, params.yaml and events")
    add("--config_file", action="append", default=[], help="YAML or JSON; a later one wins")
    add(
        "--params_override",
        action="append",
        default=[],
        help="JSON, YAML, a file or a.b=1,c=2; wins over the files",
    )
    add("--tpu", default="", help="the TPU's name, or 'local' on a TPU VM")
    for name in _UNUSED_FLAGS:
        add(f"--{name}", action="append", default=[], help=argparse.SUPPRESS)
    return parser


def _experiment(name: str) -> type[Experiment]:
    if name in _EXPERIMENTS:
        return _EXPERIMENTS[name]
    if not is_import_path(name):
        raise ConfigError(
            f"Unknown experiment {name!r}. Choose from {', '.join(_EXPERIMENTS)}, or name your "
            f"own as {FORMS}."
        )
    try:
        found = import_object(name)
    except (AttributeError, ImportError, OSError) as error:
        raise ConfigError(f"Cannot import the experiment {name!r}: {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Experiment)):
        raise ConfigError(f"{name!r} is not a subclass of Experiment.")
    return found
