"""The base of every part of a config."""

from typing import Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


class Section(BaseModel):
    """Refuses unknown keys, and converts nothing but an integer to a float."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def null_means(default: Any) -> BeforeValidator:
    """For `Annotated`, on a setting that other programs record as null when it is not set."""
    return BeforeValidator(lambda value: default if value is None else value)
