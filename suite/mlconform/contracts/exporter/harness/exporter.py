"""One adapter on one device. Exports are slow, so it keeps them for all checks of a process."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import numpy as np

from mlconform.checking import (
    Arrays,
    CheckContext,
    CheckEnded,
    Device,
    Harness,
    ProtocolError,
    Violation,
    call,
    device_names,
    received,
    require,
)
from mlconform.contracts.exporter.harness.exports import (
    Action,
    Export,
    run_export,
    run_with_separate_retries,
)
from mlconform.contracts.exporter.harness.int8_quality import share_matched
from mlconform.contracts.exporter.harness.samples import Samples, copied
from mlconform.contracts.exporter.oracles.matching import Matcher
from mlconform.contracts.exporter.protocol import ExporterAdapter, Format, Predictor, Request

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Loaded:
    predictor: Predictor

    def __call__(self, inputs: Arrays) -> Arrays:
        return self.on_own_memory(copied(inputs))

    def on_own_memory(self, inputs: Arrays) -> Arrays:
        return copied(self.uncopied(inputs))

    def uncopied(self, inputs: Arrays) -> Arrays:
        """The very arrays that the predictor returned."""

        def predictor() -> Arrays:
            return self.predictor(inputs)

        names = received(outputs := call(predictor), "What a predictor returned")
        return {name: np.asarray(outputs[name]) for name in names}


class Exporter(Harness[ExporterAdapter[Any]]):
    def __init__(
        self, adapter: ExporterAdapter[Any], device: Device, parent: Path | None = None
    ) -> None:
        super().__init__(adapter, parent)
        self.device = device
        self.formats = tuple(adapter.formats)
        self.samples = Samples(adapter, device)
        self._served: dict[str, Loaded] = {}
        self._times_served = 0
        self._kept: dict[Hashable, Any] = {}

    @classmethod
    def of_process(cls, context: CheckContext, device: Device) -> Self:
        exporter = context.cache.get((cls, device), lambda: cls(context.adapter, device))
        return cast(Self, exporter)

    @classmethod
    def for_check(cls, context: CheckContext) -> AbstractContextManager[Self]:
        return nullcontext(cls.of_process(context, context.device))

    def once(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Call `make` once per process. Checks that use one key should declare one `shares`."""
        if key not in self._kept:
            try:
                self._kept[key] = make()
            except (CheckEnded, ProtocolError) as error:
                self._kept[key] = error
        if isinstance(self._kept[key], Exception):
            raise self._kept[key]
        return cast(_Value, self._kept[key])

    def of_model(self, model: Any) -> Action:
        def export(request: Request) -> Any:
            return self.adapter.export(model, request)

        return export

    def export(
        self, action: Action, formats: Sequence[Format] | None = None, **options: Any
    ) -> Export:
        request = self._request(formats, options)
        return run_with_separate_retries(action, request, together=self.has("multi_format"))

    def export_once(self, action: Action, formats: Sequence[Format], **options: Any) -> Export:
        """Unlike `export`, do not try each format alone after an error."""
        request = self._request(formats, options)
        return run_export(action, request, together=self.has("multi_format"))

    def attempt(
        self, action: Action, formats: Sequence[Format] | None = None, **options: Any
    ) -> Export:
        """Export a model that may be refused. Each format gets its own result."""
        if self.has("skip"):
            export = self.export_once(
                action, formats or self.formats, skip_failures=True, **options
            )
            if not export.errors:
                return export
        return run_export(action, self._request(formats, options), together=False)

    def _request(self, formats: Sequence[Format] | None, options: dict[str, Any]) -> Request:
        names = [form.name for form in formats or self.formats]
        return replace(Request(names, self.folder(), self.samples.example), **options)

    def standard(self) -> Export:
        """The export of `make_model(0)` in all formats. Checks share it, and must not change it."""
        return self.once("standard", lambda: self.export(self.of_model(self.standard_model())))

    def standard_model(self) -> Any:
        return self.once("standard model", self.samples.model)

    def require_loadable(self, form: Format) -> None:
        """Raise what the standard export, or loading its artifact, raises."""
        self.once(("loadable", form.name), lambda: self.served(form))

    def usual_answer(self, form: Format) -> Arrays:
        """The standard artifact's answer to the probe, in the first call after loading."""

        def answer() -> Arrays:
            self.forget_predictor(form)
            return self.served(form)(self.samples.probe)

        return copied(self.once(("usual answer", form.name), answer))

    def fresh_predictor(self, form: Format) -> Loaded:
        return self.load(form, self.standard().path(form))

    def served(self, form: Format) -> Loaded:
        """The standard artifact as a predictor. Loading is slow, so checks share it."""
        self._times_served += 1
        if form.name not in self._served:
            self._served[form.name] = self.fresh_predictor(form)
        return self._served[form.name]

    def forget_predictor(self, form: Format) -> None:
        self._served.pop(form.name, None)

    def run_fairly(self, form: Format, check: Callable[[], None]) -> None:
        """A predictor may have state. So where a used one fails, a new one is tried."""
        used, times = self._served.get(form.name), self._times_served
        try:
            check()
        except CheckEnded:
            if not used or used is not self._served.get(form.name) or times == self._times_served:
                raise
            self.forget_predictor(form)
            check()

    def load(self, form: Format, path: Path, device: Device | None = None) -> Loaded:
        device = device or self.device_for(form)
        loaded = self.load_anywhere(form, path, device)
        if {device, self.device} != {"cpu"}:
            self._assert_answers_on(device, loaded.predictor)
        return loaded

    def device_for(self, form: Format) -> Device:
        return self.device if self.device in form.devices else form.devices[0]

    def load_anywhere(self, form: Format, path: Path, device: Device) -> Loaded:
        """Load without checking that the predictor runs on `device`."""
        if not callable(predictor := call(self.adapter.load, form.name, path, device)):
            raise ProtocolError(f"load() returned {predictor!r:.80}. Return a function of inputs.")
        return Loaded(predictor)

    def _assert_answers_on(self, device: Device, predictor: Predictor) -> None:
        places = call(self.adapter.output_devices, predictor, copied(self.samples.probe))
        if (names := device_names(places, "output_devices()")) != {device}:
            raise Violation(f"devices of the outputs: got {sorted(names)}, expected ['{device}']")

    def matcher(self, form: Format) -> Matcher:
        return Matcher(form, self.samples.per_detection)

    def require_two_models(self, form: Format) -> None:
        probe = self.samples.probe
        first, second = self.samples.eager(probe), self.samples.eager(probe, self.samples.model(1))
        matcher = self.matcher(form if is_float(form) else Format(form.name))
        require(not matcher.is_same(first, second), "the models of seeds 0 and 1 differ")

    def assert_matches_eager(self, form: Format, inputs: Arrays, when: str) -> None:
        got, matcher = self.served(form)(inputs), self.matcher(form)
        if is_float(form):
            matcher.assert_follows(got=got, oracle=self.samples.eager, inputs=inputs, when=when)
        else:
            matcher.assert_well_formed(got=got, expected=self.samples.eager(inputs), when=when)

    def assert_serves_as_usual(self, form: Format, artifact: Path | Loaded, when: str) -> None:
        """It may agree with the standard artifact, so that a shared fault is reported once."""
        predictor = self.load(form, artifact) if isinstance(artifact, Path) else artifact
        inputs, matcher = self.samples.probe, self.matcher(form)
        got = predictor(inputs)
        if not is_float(form):
            self._assert_as_good_as_usual(form, predictor, when)
        elif not matcher.is_same(got, self.samples.eager(inputs)):
            matcher.assert_follows(got=got, oracle=self.served(form), inputs=inputs, when=when)

    def assert_serves_model(self, form: Format, path: Path, model: Any, when: str) -> None:
        """For a model other than the standard one. Values count only if they are usually right."""
        samples, matcher = self.samples, self.matcher(form)
        got, usual = self.load(form, path)(samples.probe), self.usual_answer(form)
        if is_float(form) and matcher.is_same(usual, samples.eager(samples.probe)):
            oracle = functools.partial(samples.eager, model=model)
            matcher.assert_follows(got=got, oracle=oracle, inputs=samples.probe, when=when)
        elif self.is_exactly(form, got, usual):
            raise Violation(f"the answer {when}: got that of make_model(0), another model")

    def is_exactly(self, form: Format, got: Arrays, expected: Arrays) -> bool:
        """Whether two answers come from the same weights, whatever the format's tolerance."""
        return self.matcher(replace(form, tolerance=1e-7)).is_same(got, expected)

    def _assert_as_good_as_usual(self, form: Format, predictor: Loaded, when: str) -> None:
        """A calibration may be random, so two sound artifacts need not agree."""
        probe = self.samples.probe
        if self.is_exactly(form, got := predictor(probe), self.served(form)(probe)):
            return
        other = self.export(self.of_model(self.samples.model(1)), [form]).path(form)
        if self.is_exactly(form, got, self.load(form, other)(probe)):
            raise Violation(f"the answer {when}: got that of make_model(1), expected make_model(0)")
        own, usual = (
            share_matched(each, self.matcher(form), self.samples)
            for each in (predictor, self.served(form))
        )
        if own < (form.int8_quality or 0) <= usual:
            raise Violation(f"the quality {when}: got {own:.0%}, expected {form.int8_quality:.0%}")


def is_float(form: Format) -> bool:
    """The values of an int8 format are held only to its declared quality."""
    return form.int8_quality is None


def float_formats(exporter: Exporter) -> list[Format]:
    return list(filter(is_float, exporter.formats))
