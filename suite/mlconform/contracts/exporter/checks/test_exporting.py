"""What an export reports, and what it does when it fails."""

import shutil
from pathlib import Path

from mlconform.checking import (
    Device,
    ForAll,
    NotApplicable,
    Processes,
    Raised,
    Violation,
    case,
    require,
    requirement,
)
from mlconform.contracts.exporter.harness.exporter import Exporter, float_formats, is_float
from mlconform.contracts.exporter.harness.failed_exports import (
    export_unexportable,
    failed_alone,
    failing_formats,
    require_no_export,
    works,
)
from mlconform.contracts.exporter.harness.full_disk import ROOM, reported_on_a_full_disk
from mlconform.contracts.exporter.harness.per_format import per_format, require_first
from mlconform.contracts.exporter.protocol import Format

_UNKNOWN = "no_such_format"


@requirement("EXP-01")
@per_format()
def test_reports_an_artifact_that_loads(exporter: Exporter, form: Format) -> None:
    if not (path := exporter.standard().path(form)).exists():
        raise Violation(f"the reported artifact does not exist: {path.name}")

    exporter.require_loadable(form)
    if (error := exporter.standard().joint_error) and not exporter.standard().errors:
        raise Violation(f"each format can be exported alone, and not all together. {error}")


@requirement("EXP-03")
def test_names_an_unknown_format(exporter: Exporter, device: Device) -> None:
    known = exporter.formats[0]
    exporter.standard().path(known)

    export = exporter.export_once(
        exporter.of_model(exporter.samples.model()), [known, Format(_UNKNOWN)]
    )

    if not export.errors:
        raise Violation(
            f"the format {_UNKNOWN!r}: got a report of {list(export.paths)}, expected an error"
        )
    if _UNKNOWN not in str(error := export.errors[_UNKNOWN]):
        raise Violation(f"the error does not name the format {_UNKNOWN!r}. {error}")


@requirement("EXP-04", case("raises"), seconds=8, shares="failed export")
@per_format()
def test_raises_when_a_format_fails(exporter: Exporter, form: Format) -> None:
    export = failed_alone(exporter, form).export

    require_no_export(exporter, form, export)
    if not export.errors:
        raise Violation(f"a failed export: got a report of {list(export.paths)}, expected an error")


@requirement("EXP-04", case("skip", needs=["skip"]), seconds=7)
@per_format()
def test_goes_on_if_told_to_skip(exporter: Exporter, form: Format) -> None:
    exporter.standard().path(form)
    usable = [each for each in exporter.formats if each.name in exporter.standard().paths]
    failing = failing_formats(exporter)
    failing_first = sorted(usable, key=lambda each: each not in failing)
    export = exporter.once(
        "skip", lambda: export_unexportable(exporter, failing_first, skip_failures=True).export
    )

    if form not in failing:
        if form.name not in export.paths:
            raise Violation("the format was not exported, because an earlier format had failed")
        exporter.load(form, export.paths[form.name])
    elif form.name in export.paths:
        require_no_export(exporter, form, export)
        raise Violation("the format failed, and the export reported it as a success")
    elif export.errors and not all(each in failing for each in usable):
        # With nothing left to go on to, an error is a fair way to say that all have failed.
        raise Violation(
            f"the export raised an error despite skip_failures. {export.errors[form.name]}"
        )


def _loadable_remains(exporter: Exporter, form: Format) -> list[Path]:
    """They are listed once, before another export uses the folder."""

    def find() -> list[Path]:
        export, is_folder = failed_alone(exporter, form).export, standard.path(form).is_dir()
        require_no_export(exporter, form, export)
        left = (p for p in (export.folder, *export.folder.rglob("*")) if p.is_dir() == is_folder)
        return [path.relative_to(export.folder) for path in left if works(exporter, form, path)]

    standard = exporter.standard()
    return exporter.once(("remains", form.name), find)


@requirement("EXP-05", case("nothing-left"), shares="failed export")
@per_format()
def test_a_failed_export_leaves_nothing_loadable(exporter: Exporter, form: Format) -> None:
    for name in _loadable_remains(exporter, form):
        raise Violation(f"the failed export left {str(name)!r}, which loads and runs")


@requirement("EXP-05", case("earlier-kept"), seconds=8, shares="failed export")
@per_format()
def test_a_failed_export_keeps_the_earlier_artifact(exporter: Exporter, form: Format) -> None:
    require_no_export(exporter, form, failed_alone(exporter, form).export)
    standard, folder = exporter.standard(), exporter.folder()
    shutil.copytree(standard.folder, folder, symlinks=True, dirs_exist_ok=True)
    require(standard.path(form).is_relative_to(standard.folder), "the artifact is in the folder")
    path = folder / standard.path(form).relative_to(standard.folder)
    before = exporter.load(form, path)(exporter.samples.probe)

    export_unexportable(exporter, [form], folder=folder)

    try:
        after = exporter.load(form, path)(exporter.samples.probe)
    except Raised as error:
        cause = str(error.__cause__).strip().partition("\n")[0]
        raise Violation(
            f"after a failed export, the earlier artifact is gone or broken: {cause}"
        ) from None
    exporter.matcher(form).assert_same(got=after, expected=before, when="after a failed export")


@requirement("EXP-05", case("next-export"), seconds=2, shares="failed export")
@per_format()
def test_a_failed_export_does_not_hinder_the_next(
    exporter: Exporter, form: Format, for_all: ForAll
) -> None:
    require_first(form, failing_formats(exporter), for_all)
    exporter.require_two_models(form)
    if _loadable_remains(exporter, form):
        raise NotApplicable("The failed export left an artifact, which it may refuse to replace.")
    failed, make = failed_alone(exporter, form).export, exporter.samples.model
    if failed.paths:
        raise NotApplicable("The export did not fail, which EXP-04 reports.")

    export = exporter.export(exporter.of_model(make(1)), [form], folder=failed.folder)

    exporter.assert_serves_model(form, export.path(form), make(1), "after a failed export")


@requirement("EXP-38", seconds=3)
@per_format()
def test_reports_no_success_on_a_full_disk(
    exporter: Exporter, form: Format, for_all: ForAll, processes: Processes
) -> None:
    require_first(form, exporter.formats, for_all)
    exporter.usual_answer(form)

    if path := reported_on_a_full_disk(exporter, form, processes):
        when = f"with room for only {ROOM} bytes in each file"
        if not works(exporter, form, path):
            raise Violation(f"an export {when}: got a report of success, and no working artifact")
        exporter.assert_serves_as_usual(form, path, when)


@requirement("EXP-30", seconds=7)
@per_format(is_float)
def test_does_not_ship_a_wrong_conversion(exporter: Exporter, form: Format) -> None:
    samples, make = exporter.samples, exporter.adapter.make_mistraced
    exporter.standard().path(form)
    expected = samples.eager(samples.example, samples.odd_model(make))

    export = exporter.once(
        "mistraced",
        lambda: exporter.attempt(
            exporter.of_model(samples.odd_model(make)), float_formats(exporter)
        ),
    )

    if form.name in export.paths:
        got = exporter.load(form, export.path(form))(samples.example)
        when = "on the example, in an artifact reported as a success"
        exporter.matcher(form).assert_same(got=got, expected=expected, when=when)
        raise NotApplicable("The model of make_mistraced() is converted correctly.")
