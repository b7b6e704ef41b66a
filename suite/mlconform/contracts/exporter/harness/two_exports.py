"""Exports that follow each other into one folder. Several checks look at this one history."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from mlconform.checking import Arrays, CheckEnded, NotApplicable, arrange, call
from mlconform.contracts.exporter.harness.artifact_files import size_of
from mlconform.contracts.exporter.harness.exporter import Exporter, Loaded
from mlconform.contracts.exporter.harness.exports import Export
from mlconform.contracts.exporter.harness.samples import copied
from mlconform.contracts.exporter.protocol import Format


class FirstExport(NamedTuple):
    """Of `make_model(1)`, with the formats in reverse order."""

    export: Export
    model: Any
    step: Callable[[Arrays], None] | None
    """Its optimiser was made before the export."""


class Replaced(NamedTuple):
    """An artifact of the first export, as it was before the second."""

    predictor: Loaded
    answer: Arrays
    size: int


def first_export(exporter: Exporter) -> FirstExport:
    def export() -> FirstExport:
        step = arrange(exporter.adapter.training_step, model := exporter.samples.model(1))
        formats = exporter.formats[::-1]
        return FirstExport(exporter.export(exporter.of_model(model), formats), model, step)

    return exporter.once("first export", export)


def replaced(exporter: Exporter, form: Format) -> Replaced:
    def load() -> Replaced:
        predictor = exporter.load(form, path := first_export(exporter).export.path(form))
        return Replaced(predictor, predictor(exporter.samples.probe), size_of(path))

    return exporter.once(("replaced", form.name), load)


def second_export(exporter: Exporter, form: Format) -> Export:
    """Of `make_model(0)`, to the folder of the first."""

    def export() -> Export:
        for each in exporter.formats:
            with contextlib.suppress(CheckEnded):
                replaced(exporter, each)
        model, folder = exporter.samples.model(0), first_export(exporter).export.folder
        return exporter.export(exporter.of_model(model), folder=folder)

    exporter.require_two_models(form)
    second = exporter.once("second export", export)
    replaced(exporter, form)
    if form.name in second.errors:
        raise NotApplicable("It refuses to export over an earlier artifact.")
    return second


def second_predictor(exporter: Exporter, form: Format) -> Loaded:
    path = second_export(exporter, form).path(form)
    return exporter.once(("second predictor", form.name), lambda: exporter.load(form, path))


def trained_twin(exporter: Exporter) -> Any:
    """`make_model(1)` after one step and no export. None if the adapter cannot train it."""

    def train() -> Any:
        step = arrange(exporter.adapter.training_step, twin := exporter.samples.model(1))
        if step:
            arrange(step, copied(exporter.samples.example))
        return twin if step else None

    return exporter.once("trained twin", train)


def trained_after_its_export(exporter: Exporter) -> Any:
    """The model of the first export, after the step that its twin has taken."""

    def train() -> Any:
        _, model, step = first_export(exporter)
        if trained_twin(exporter) is not None and step:
            call(step, copied(exporter.samples.example))
        return model

    return exporter.once("trained", train)
