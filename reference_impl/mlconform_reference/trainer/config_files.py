"""From an experiment's defaults, files and overrides to a checked config, and back to a file."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from mlconform_reference._config.loading import (
    FORMAT,
    SettingsError,
    defaults,
    load_settings,
    settings_of,
)
from mlconform_reference._config.writing import dump
from mlconform_reference.trainer.errors import ConfigError
from mlconform_reference.trainer.task import Experiment

_Experiment = TypeVar("_Experiment", bound=Experiment)


def load_config(
    experiment: type[_Experiment],
    files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    *overrides: str | Mapping[str, Any],
) -> _Experiment:
    """Each file wins over the defaults and the files before it, and each override over all."""
    files = [files] if isinstance(files, str | os.PathLike) else files
    try:
        config = load_settings(
            experiment, files, overrides, third_party=experiment._third_party_keys
        )
    except SettingsError as error:
        raise ConfigError(str(error)) from None
    for problem in _without_effect(config, defaults(experiment)):
        warnings.warn(problem, stacklevel=2)
    return config


def to_yaml(config: Experiment) -> bytes:
    return dump({"format": FORMAT, **settings_of(config)})


def _without_effect(config: Experiment, unchanged: Mapping[str, Any]) -> Iterator[str]:
    """A branch that was changed, of a section whose `type` chooses another."""
    sections = config.trainer.optimizer_config.model_dump(mode="json", exclude={"rate_factors"})
    for name, section in sections.items():
        key, before = f"trainer.optimizer_config.{name}", unchanged["trainer"]["optimizer_config"]
        for branch in section.keys() - {"type", section["type"]}:
            if section[branch] != before[name][branch]:
                yield f"{key}.{branch} has no effect, since {key}.type is {section['type']!r}."
