"""Exports of the model that cannot be exported."""

from pathlib import Path
from typing import Any, NamedTuple

from mlconform.checking import NotApplicable, arrange, refuses, require
from mlconform.contracts.exporter.harness.exporter import Exporter, is_float
from mlconform.contracts.exporter.harness.exports import Export
from mlconform.contracts.exporter.protocol import Format


class Failure(NamedTuple):
    export: Export
    model: Any


def failing_formats(exporter: Exporter) -> list[Format]:
    names = exporter.adapter.failing_formats
    return [form for form in exporter.formats if names is None or form.name in names]


def unexportable(exporter: Exporter, *, is_training: bool = False) -> Any:
    model = exporter.samples.odd_model(exporter.adapter.make_unexportable)
    exporter.samples.eager(exporter.samples.example, model)
    if is_training:
        arrange(exporter.adapter.set_training, model)
    return model


def export_unexportable(
    exporter: Exporter, formats: list[Format], *, is_training: bool = False, **options: object
) -> Failure:
    model = unexportable(exporter, is_training=is_training)
    return Failure(exporter.export_once(exporter.of_model(model), formats, **options), model)


def failed_alone(exporter: Exporter, form: Format) -> Failure:
    if form not in failing_formats(exporter):
        raise NotApplicable("It is not among the failing formats.")
    exporter.standard().path(form)
    return exporter.once(("failed", form.name), lambda: export_unexportable(exporter, [form]))


def works(exporter: Exporter, form: Format, path: Path) -> bool:
    return path.exists() and not refuses(lambda: exporter.load(form, path)(exporter.samples.probe))


def require_no_export(exporter: Exporter, form: Format, export: Export) -> None:
    """The adapter may be wrong about its model, which is not the framework's fault."""
    if form.name in export.paths and works(exporter, form, export.paths[form.name]):
        got = exporter.load(form, export.paths[form.name])(exporter.samples.example)
        expected = exporter.samples.eager(exporter.samples.example, unexportable(exporter))
        require(
            is_float(form) and not exporter.matcher(form).is_same(got, expected),
            "the model of make_unexportable() cannot be exported in this format",
        )
