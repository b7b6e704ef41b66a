"""An artifact away from where it was made."""

import contextlib
import importlib.util
import pickle
import shutil
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlconform.checking import (
    Array,
    CheckContext,
    Device,
    NotApplicable,
    PackageAbsent,
    Processes,
    ProtocolError,
    Raised,
    Violation,
    case,
    each,
    received,
    require,
    requirement,
)
from mlconform.contracts.exporter.harness import serving_script
from mlconform.contracts.exporter.harness.artifact_files import files_of, set_aside
from mlconform.contracts.exporter.harness.exporter import Exporter, is_float
from mlconform.contracts.exporter.harness.per_format import per_format
from mlconform.contracts.exporter.protocol import Format

_LAST_LINES = 8
_NEEDLE = 48
_DISTINCT_VALUES = 12


@requirement("EXP-11", seconds=2)
@per_format()
def test_works_after_a_move(exporter: Exporter, form: Format) -> None:
    standard, probe = exporter.standard(), exporter.samples.probe
    expected, path = exporter.usual_answer(form), standard.path(form)
    moved = exporter.folder() / path.name
    if path.is_dir():
        shutil.copytree(path, moved, symlinks=True)
    else:
        shutil.copy(path, moved, follow_symlinks=False)

    with set_aside(standard.folder, exporter.folder()):
        got = exporter.load(form, moved)(probe)

    exporter.matcher(form).assert_same(got=got, expected=expected, when="after a move")


def _answer_file(exporter: Exporter, form: Format) -> Path:
    return exporter.once(("a server's answer", form.name), lambda: exporter.folder() / "answer")


def _run_a_server(exporter: Exporter, form: Format, processes: Processes) -> None:
    """It also answers for the later formats of the same runtime, if it can."""
    load, own = exporter.adapter.load, type(exporter.adapter).__module__
    module, function = getattr(load, "__module__", own), getattr(load, "__name__", "")
    if module == own or getattr(sys.modules.get(module), function, None) is not load:
        raise ProtocolError(
            "A fresh process must import load() without the adapter. Make it a function in a "
            "module of its own, and write `load = staticmethod(that_function)`."
        )
    for name in form.runtime:
        if not importlib.util.find_spec(name.partition(".")[0]):
            raise PackageAbsent(f"Its runtime needs the module {name!r}. Install it.")
    paths, later = exporter.standard().paths, exporter.formats[exporter.formats.index(form) :]
    order = {
        "sys.path": [str(Path(entry).absolute()) for entry in sys.path],
        "runtime": list(form.runtime),
        "absent": [own, *exporter.adapter.model_modules],
        "module": module,
        "function": function,
        "artifacts": [
            ((f.name, paths[f.name], exporter.device_for(f)), str(_answer_file(exporter, f)))
            for f in later
            if f.name in paths and list(f.runtime) == list(form.runtime)
        ],
        "inputs": pickle.dumps(exporter.samples.probe),
    }
    (mailbox := exporter.folder() / "order").write_bytes(pickle.dumps(order))
    script = Path(serving_script.__file__)
    status, output = processes.run_script(script, str(mailbox), folder=mailbox.parent)
    if status or not _answer_file(exporter, form).exists():
        last = "\n".join(output.splitlines()[-_LAST_LINES:])
        raise Violation(
            f"a process with the runtime {list(form.runtime)} and without the model's source "
            f"gave no answer (status {status}):\n{last}"
        )


@requirement("EXP-12", seconds=10)
@per_format()
def test_loads_without_the_models_source(
    exporter: Exporter, form: Format, processes: Processes
) -> None:
    probe, usual = exporter.samples.probe, exporter.served(form)

    if not (answer := _answer_file(exporter, form)).exists():
        _run_a_server(exporter, form, processes)

    got = received(pickle.loads(answer.read_bytes()), "What a predictor returned")
    exporter.matcher(form).assert_follows(
        got=got, oracle=usual, inputs=probe, when="in a fresh process"
    )


@requirement("EXP-13", *each("damage", ["missing", "truncated"]))
@per_format()
def test_refuses_a_damaged_artifact(exporter: Exporter, form: Format, damage: str) -> None:
    path, probe = exporter.standard().path(form), exporter.samples.probe
    expected = exporter.usual_answer(form)
    require(files := files_of(path), "the artifact has a file")

    for file in files:
        content = file.read_bytes()
        for kept in (
            [None] if damage == "missing" else [0, len(content) // 2, len(content) * 19 // 20]
        ):
            when = (
                f"without {file.name}" if kept is None else f"with {file.name} cut to {kept} bytes"
            )
            with set_aside(file, exporter.folder()), contextlib.suppress(Raised):
                if kept is not None:
                    file.write_bytes(content[:kept])
                got = exporter.load(form, path)(probe)
                exporter.matcher(form).assert_same(got=got, expected=expected, when=when)


def _traces_of(array: Array) -> Iterator[bytes]:
    """Runs of its values that cannot be there by chance, as it may have been stored."""
    layouts = [
        array,
        *([np.moveaxis(array, 0, -1), np.moveaxis(array, -1, 0)] if array.ndim else []),
    ]
    for values in map(np.ravel, layouts):
        for start in range(0, len(values), max(len(values) // 8, _NEEDLE)):
            run = values[start : start + _NEEDLE]
            # A count such as 0, 1, 2 is in many a model.
            if len(np.unique(run)) >= _DISTINCT_VALUES and np.ptp(np.diff(run.astype(float))):
                yield from (run.tobytes(), run.astype(np.float32).tobytes())
                if run.dtype.kind == "f" and 0 <= run.min() <= run.max() <= 1:
                    yield np.rint(run * 255).astype(np.uint8).tobytes()


def _contents(file: Path) -> Iterator[bytes]:
    yield file.read_bytes()
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        yield from map(archive.read, archive.namelist())


@requirement("EXP-14", case("data"))
@per_format()
def test_embeds_no_example(exporter: Exporter, form: Format) -> None:
    example = exporter.samples.example
    traces = {trace: name for name, array in example.items() for trace in _traces_of(array)}
    if not traces:
        raise NotApplicable("The example has too few distinct values to be recognised.")

    for file in files_of(exporter.standard().path(form)):
        for content in _contents(file):
            for name in (name for trace, name in traces.items() if trace in content):
                raise Violation(f"{file.name} holds the values of the example's {name!r}")


@requirement("EXP-32", case("from-cpu", is_from_cpu=True), case("to-cpu", is_from_cpu=False))
@per_format(is_float)
def test_runs_on_another_device(
    exporter: Exporter, form: Format, context: CheckContext, is_from_cpu: bool
) -> None:
    device = exporter.device
    origin: Device
    destination: Device
    origin, destination = ("cpu", device) if is_from_cpu else (device, "cpu")
    if device == "cpu":
        raise NotApplicable("The check needs a second device.")
    if origin not in exporter.adapter.devices or destination not in form.devices:
        raise NotApplicable(f"No format goes from the {origin} to the {destination}.")
    path = Exporter.of_process(context, origin).standard().path(form)

    got = exporter.load(form, path, destination)(probe := exporter.samples.probe)

    when = f"exported on the {origin} and run on the {destination}"
    exporter.matcher(form).assert_follows(
        got=got, oracle=exporter.samples.eager, inputs=probe, when=when
    )
