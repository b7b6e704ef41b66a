"""The command's settings, in capitals like D2Go's."""

from typing import Any, Literal

from pydantic import Field, PositiveInt

from mlconform_reference._config.section import Section


class Model(Section):
    BUILDER: str = ""
    """module:function, which returns the nn.Module."""
    ARGUMENTS: dict[str, Any] = Field(default={})
    CHECKPOINT: str = ""
    """A file of the EMA runner. Without it, the builder's weights are exported."""
    WEIGHTS: Literal["live", "ema"] = "live"
    EMA_HOOK: str = "ema"


class Input(Section):
    EXAMPLES: str = ""
    """An image or a folder of images for a Mask R-CNN, and otherwise .npz files of the inputs."""
    MOST_EXAMPLES: PositiveInt = 8
    DYNAMIC_AXES: dict[str, Any] = Field(default={})


class ExportConfig(Section):
    MODEL: Model = Model()
    INPUT: Input = Input()
