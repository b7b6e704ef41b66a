"""What an exporter's adapter declares and implements."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from mlconform.checking import Adapter, Array, Arrays, Device, needed_for

Model = TypeVar("Model")

Predictor = Callable[[Arrays], Arrays]
"""A loaded artifact, as its users call it. It takes and gives what `run_eager` does."""

RawPredictor = Callable[[Sequence[Array]], Sequence[Array]]
"""The model's file alone, from flat inputs to flat outputs."""


@dataclass(frozen=True)
class Format:
    name: str
    _: KW_ONLY
    runtime: Sequence[str] = ()
    """The modules that its users must import before they load it."""
    dynamic: Mapping[str, range] = field(default_factory=dict)
    """The sizes that it takes, by their names in `example_sizes`. Any other size is fixed."""
    tolerance: float = 1e-4
    """A share of each output's largest value, or of 1 if that is larger."""
    devices: Sequence[Device] = ("cpu",)
    """Where it can be loaded."""
    style: Literal["torchvision", "caffe2"] | None = None
    padded_to: int | None = None
    """Its per-detection outputs always have so many rows. Padding has no score above 0."""
    int8_quality: float | None = None
    """It is quantised, and matches at least this share of the detections, or of the values."""
    flipped: float = 0
    """The share of an integer or bool output that rounding may change, as in an argmax."""


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a detector reports. Its input `image` is CHW, and its boxes are x1, y1, x2, y2."""

    per_detection: Collection[str] = ("boxes", "classes", "scores", "masks")
    """The outputs with a row per detection, of which it must have the first three."""
    cap: int | None = None
    """The most detections that it returns."""
    label_base: int = 0
    """The first class that is not the background, in the outputs."""


@dataclass(frozen=True)
class Sample:
    seed: int
    sizes: Mapping[str, int]
    objects: int
    """For a detector, about how many things there are to find."""


@dataclass(frozen=True)
class Request:
    formats: Sequence[str]
    """Just one, without the capability `multi_format`."""
    folder: Path
    """It exists, and may hold an earlier export."""
    example: Arrays
    skip_failures: bool = False
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    """The weights' dtype. The predictor still gets the usual inputs, and may have to cast them."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One layer of the scenario's settings. What is None, this layer does not set."""

    seed: int | None = None
    """Chooses the weights of `make_model(seed)`."""
    dataset: Path | None = None
    """A folder with COCO's `annotations.json` and `images`, which give the example."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str | None = None
    """NumPy's name for it."""
    shape: Sequence[int | str | None] | None = None
    """Anything but a number stands for a size that varies."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a manifest says. Leave out what it does not."""

    outputs: Sequence[TensorInfo]
    """In the order of the raw call, under the names that `run_eager` uses."""
    inputs: Sequence[TensorInfo] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    value_range: Sequence[float] | None = None
    box_format: str | None = None
    label_base: int | None = None


class ExporterAdapter(Adapter, Generic[Model]):
    component: ClassVar[str] = "exporter"

    formats: Sequence[Format] = ()
    """The first format is exported and loaded once before any check runs."""

    example_sizes: Mapping[str, int] = {}
    """The example's sizes. Any names will do, but checks know `batch`, `height` and `width`.

    With `styles`, they are sizes at which the model does not resize.
    """

    model_modules: Collection[str] = ()
    """What defines the model, its framework included. A server has only a format's `runtime`."""

    conventions: Conventions = Conventions()

    failing_formats: Collection[str] | None = None
    """The formats that cannot export the model of `make_unexportable`. None means all."""

    @abstractmethod
    def make_model(self, seed: int, device: Device) -> Model:
        """A new model, ready for inference. Its weights depend on `seed` alone, which is 0 or 1."""

    @abstractmethod
    def make_inputs(self, sample: Sample) -> Arrays:
        """The same for the same sample. Prefer floats, with which a near tie can be recognised."""

    @abstractmethod
    def run_eager(self, model: Model, inputs: Arrays) -> Arrays:
        """Run the model in the mode that it is in, with the preprocessing that a predictor has."""

    @abstractmethod
    def export(self, model: Model, request: Request) -> Mapping[str, Path]:
        """For each format that it reports as a success, the file or folder that users ship."""

    @abstractmethod
    def load(self, name: str, path: Path, device: Device) -> Predictor:
        """Make this a `staticmethod` of a function in a module that a server could import."""

    def model_devices(self, model: Model) -> Collection[str]:
        """Where its tensors really are."""
        return {"cpu"}

    def output_devices(self, predictor: Predictor, inputs: Arrays) -> Collection[str]:
        """Where the outputs really are, before they become arrays."""
        return {"cpu"}

    def training_step(self, model: Model) -> Callable[[Arrays], None] | None:
        """Make an optimiser now, and return a function that takes one small step on some inputs.

        The step must change the outputs, and alike for two equal models. None means no training.
        """
        return None

    @needed_for("snapshot")
    def snapshot(self, model: Model) -> Arrays:
        """Its parameters and buffers, and each part's mode as a bool."""
        raise NotImplementedError

    @needed_for("modes")
    def set_training(self, model: Model) -> None:
        raise NotImplementedError

    @needed_for("framework_state")
    def framework_state(self) -> Mapping[str, object]:
        """Such as the random state, grad mode and thread count, as values that `==` compares."""
        raise NotImplementedError

    @needed_for("unexportable")
    def make_unexportable(self, device: Device) -> Model:
        """A model that runs eagerly on the usual inputs, and that cannot be exported."""
        raise NotImplementedError

    @needed_for("mistraced")
    def make_mistraced(self, device: Device) -> Model:
        """A model whose conversion raises no error, but changes its outputs on the example."""
        raise NotImplementedError

    @needed_for("proposals")
    def make_selective(self, device: Device) -> Model:
        """A detector that finds the usual objects, and makes no proposal in an empty sample."""
        raise NotImplementedError

    @needed_for("batch")
    def run_batch(self, predictor: Predictor, rows: Sequence[Arrays]) -> Sequence[Arrays]:
        """Run the rows as one batch. Each row, and each answer, has a `batch` of 1."""
        raise NotImplementedError

    @needed_for("manifest")
    def manifest_file(self, name: str, path: Path) -> Path:
        raise NotImplementedError

    @needed_for("manifest")
    def read_manifest(self, document: Any) -> Manifest:
        """Translate the parsed JSON. Add nothing that it does not say."""
        raise NotImplementedError

    @needed_for("ema")
    def save_checkpoint(self, live: Model, average: Model | None, folder: Path) -> Path:
        """A training checkpoint in which the average, if any, has the weights of `average`."""
        raise NotImplementedError

    @needed_for("ema")
    def export_checkpoint(
        self, checkpoint: Path, weights: Literal["live", "average"], request: Request
    ) -> Mapping[str, Path]:
        raise NotImplementedError

    @needed_for("styles")
    def export_configured(
        self, in_file: Settings, overrides: Settings, request: Request
    ) -> Mapping[str, Path]:
        """Write `in_file` as a config file, and run the exporter on it with `overrides`."""
        raise NotImplementedError

    def load_raw(self, name: str, path: Path) -> RawPredictor:
        """For `manifest` and `styles`. Without a style, it gets the inputs in their order."""
        raise NotImplementedError

    def weight_dtypes(self, name: str, path: Path) -> Mapping[str, int]:
        """For `int8` and `precision`: the elements of its matrices and kernels, by stored dtype."""
        raise NotImplementedError
