"""An export to a folder that an earlier one has used."""

import shutil
from pathlib import Path
from typing import Any

from mlconform.checking import (
    ForAll,
    NotApplicable,
    ProtocolError,
    Raised,
    Violation,
    case,
    refuses,
    require,
    requirement,
)
from mlconform.contracts.exporter.harness.artifact_files import files_of, set_aside, size_of
from mlconform.contracts.exporter.harness.exporter import Exporter, is_float
from mlconform.contracts.exporter.harness.exports import Export
from mlconform.contracts.exporter.harness.failed_exports import works
from mlconform.contracts.exporter.harness.per_format import per_format, require_first
from mlconform.contracts.exporter.harness.two_exports import (
    replaced,
    second_export,
    second_predictor,
    trained_after_its_export,
)
from mlconform.contracts.exporter.protocol import Format

# Names, dates and compression vary a little between two exports of one model.
_GROWTH, _GROWTH_IN_BYTES = 1.1, 64


@requirement("EXP-08", case("again"), seconds=18, shares="two exports")
@per_format()
def test_serves_the_new_weights(exporter: Exporter, form: Format) -> None:
    predictor = second_predictor(exporter, form)

    got = predictor(exporter.samples.probe)

    if exporter.is_exactly(form, got, replaced(exporter, form).answer):
        raise Violation("after an export of new weights to its folder, it serves the old ones")
    exporter.assert_serves_as_usual(form, predictor, "after a second export")


@requirement("EXP-08", case("alongside", needs=["multi_format"]), shares="two exports")
@per_format(is_float)
def test_serves_the_same_whatever_else_is_exported(exporter: Exporter, form: Format) -> None:
    if len(exporter.formats) < 2:
        raise NotApplicable("The target has one format.")
    samples, matcher = exporter.samples, exporter.matcher(form)
    # In one of the two orders, each format comes after each other one.
    exports = [
        (0, "in their order", exporter.usual_answer(form)),
        (1, "in reverse order", replaced(exporter, form).answer),
    ]
    if all(
        matcher.is_same(got, samples.eager(samples.probe, samples.model(seed)))
        for seed, _, got in exports
    ):
        return

    for seed, order, got in exports:
        alone = exporter.export(exporter.of_model(samples.model(seed)), [form]).path(form)
        when = f"with all formats exported {order}, against this one alone"
        matcher.assert_follows(
            got=got, oracle=exporter.load(form, alone), inputs=samples.probe, when=when
        )


def _third_export(exporter: Exporter, second: Export, form: Format) -> tuple[Any, Export]:
    """The first export's model again, trained if it can be, over a copy of the second export."""

    def export() -> tuple[Any, Export]:
        try:
            model = trained_after_its_export(exporter)
            exporter.samples.eager(exporter.samples.probe, model)
        except (ProtocolError, Raised):
            raise NotApplicable("An export has broken the model, which EXP-06 reports.") from None
        shutil.copytree(second.folder, folder := exporter.folder(), True, dirs_exist_ok=True)
        return model, exporter.export(exporter.of_model(model), [form], folder=folder)

    return exporter.once(("third export", form.name), export)


@requirement("EXP-08", case("same-model"), seconds=2, shares="two exports")
@per_format()
def test_serves_a_model_that_was_exported_before(
    exporter: Exporter, form: Format, for_all: ForAll
) -> None:
    require_first(form, exporter.formats, for_all)

    model, third = _third_export(exporter, second_export(exporter, form), form)

    when = "of a model that was exported, trained on if possible, and exported again"
    exporter.assert_serves_model(form, third.path(form), model, when)


def _contents(artifact: Path) -> list[bytes]:
    return [file.read_bytes() for file in files_of(artifact)]


@requirement("EXP-08", case("fewer", needs=["multi_format"]), shares="two exports")
@per_format()
def test_a_format_that_is_left_out_is_not_mixed(exporter: Exporter, form: Format) -> None:
    if form == (chosen := exporter.formats[0]):
        raise NotApplicable("No format is left out.")
    second, probe = second_export(exporter, form), exporter.samples.probe
    require(second.path(form).is_relative_to(second.folder), "the artifact is in the folder")

    model, third = _third_export(exporter, second, chosen)

    # It may also be removed, be refreshed or refuse to load.
    path = third.folder / second.path(form).relative_to(second.folder)
    if _contents(path) != _contents(second.path(form)) and works(exporter, form, path):
        got, old = exporter.load(form, path)(probe), second_predictor(exporter, form)(probe)
        if not exporter.matcher(form).is_same(got, old):
            when = f"after only {chosen.name} was exported again, with other weights"
            exporter.assert_serves_model(form, path, model, when)


@requirement("EXP-37", case("leftovers"), shares="two exports")
@per_format()
def test_keeps_nothing_of_the_earlier_artifact(exporter: Exporter, form: Format) -> None:
    size = size_of(second_export(exporter, form).path(form))

    exporter.usual_answer(form)  # A loader may add a cache to each artifact.
    clean = max(size_of(exporter.standard().path(form)), replaced(exporter, form).size)

    if size > max(_GROWTH * clean, clean + _GROWTH_IN_BYTES):
        raise Violation(
            f"the artifact's size after a second export: got {size} bytes, expected at most about "
            f"{clean}, as in an empty folder"
        )


@requirement("EXP-37", case("running"), shares="two exports")
@per_format()
def test_a_running_predictor_keeps_its_weights(exporter: Exporter, form: Format) -> None:
    second, probe = second_export(exporter, form), exporter.samples.probe
    predictor, expected, _ = replaced(exporter, form)
    matcher, new = exporter.matcher(form), second_predictor(exporter, form)

    try:
        got = predictor(probe)
    except Raised:
        return

    if matcher.is_same(got, new(probe)):
        with set_aside(second.folder, exporter.folder()):
            if refuses(lambda: predictor(probe)):
                return  # It opens the artifact for each call, and so follows it by design.
    when = "of a predictor that was loaded before a second export, against its earlier answer"
    matcher.assert_same(got=got, expected=expected, when=when)
