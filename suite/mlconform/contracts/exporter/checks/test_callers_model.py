"""The model that was given to an export: what it holds, computes and learns afterwards."""

import functools
from collections.abc import Iterable
from typing import Any

from mlconform.checking import (
    Arrays,
    Device,
    NotApplicable,
    Raised,
    Violation,
    arrange,
    assert_close,
    assert_identical,
    call,
    case,
    device_names,
    received,
    require,
    requirement,
)
from mlconform.contracts.exporter.harness.exporter import Exporter
from mlconform.contracts.exporter.harness.exports import Export
from mlconform.contracts.exporter.harness.failed_exports import (
    export_unexportable,
    failed_alone,
    failing_formats,
    unexportable,
)
from mlconform.contracts.exporter.harness.per_format import per_format
from mlconform.contracts.exporter.harness.samples import copied, ends_of
from mlconform.contracts.exporter.harness.two_exports import trained_after_its_export, trained_twin
from mlconform.contracts.exporter.oracles.matching import Matcher
from mlconform.contracts.exporter.protocol import Format

_AFTER = "of the caller's model after an export"
_CALLS = 16


def _exported_model(exporter: Exporter) -> Any:
    exporter.standard().require_any(exporter.formats)
    return exporter.standard_model()


def _training_model(exporter: Exporter) -> Any:
    arrange(exporter.adapter.set_training, model := exporter.samples.model())
    return model


def _snapshot(exporter: Exporter, model: Any) -> Arrays:
    if not exporter.has("snapshot"):
        return {}
    return received(arrange(exporter.adapter.snapshot, model), "What snapshot() returned")


def _exported_in_training(exporter: Exporter) -> tuple[Export, Any, Arrays]:
    """The export, its model, and that model's state before any check has run it."""

    def export() -> tuple[Export, Any, Arrays]:
        export = exporter.attempt(exporter.of_model(model := _training_model(exporter)))
        return export, model, _snapshot(exporter, model)

    return exporter.once("training", export)


def _run(exporter: Exporter, model: Any, inputs: Arrays) -> Arrays:
    outputs = call(exporter.adapter.run_eager, model, copied(inputs))
    return received(outputs, "What run_eager() returned")


def _tightest(exporter: Exporter) -> Matcher:
    return exporter.matcher(Format("", tolerance=min(each.tolerance for each in exporter.formats)))


def _assert_computes_alike(
    exporter: Exporter, model: Any, twin: Any, inputs: Iterable[Arrays], when: str
) -> None:
    oracle = functools.partial(exporter.samples.eager, model=twin)
    for each in inputs:
        got = _run(exporter, model, each)
        _tightest(exporter).assert_follows(got=got, oracle=oracle, inputs=each, when=when)


def _assert_holds_alike(*, got: Arrays, expected: Arrays, when: str) -> None:
    assert_identical(got=got, expected=expected, when=when)
    for name, array in got.items():
        if name not in expected or array.dtype != expected[name].dtype:
            due = expected[name].dtype if name in expected else "no such entry"
            raise Violation(f"{name} {when}: got {array.dtype}, expected {due}")


def _state_after_the_export(exporter: Exporter) -> Arrays:
    return exporter.once("state", lambda: _snapshot(exporter, _exported_model(exporter)))


@requirement("EXP-06", case("outputs"))
def test_the_model_computes_what_it_did(exporter: Exporter, device: Device) -> None:
    model, samples = _exported_model(exporter), exporter.samples
    _state_after_the_export(exporter)  # Running it may fill a buffer.
    others = (samples.inputs(1, sizes) for sizes in ends_of(exporter.formats[0]))

    places = device_names(call(exporter.adapter.model_devices, model), "model_devices()")
    if places != {device}:
        raise Violation(
            f"the model's devices after an export: got {sorted(places)}, expected {device}"
        )
    _assert_computes_alike(exporter, model, samples.model(), [samples.probe, *others], _AFTER)


@requirement(
    "EXP-06",
    case("state", needs=["snapshot"], is_training=False),
    case("training", needs=["snapshot", "modes"], is_training=True),
    shares="export in training",
)
def test_the_model_holds_what_it_did(exporter: Exporter, device: Device, is_training: bool) -> None:
    twin = _training_model(exporter) if is_training else exporter.samples.model()
    require(expected := _snapshot(exporter, twin), "snapshot() returns something")

    got = _exported_in_training(exporter)[2] if is_training else _state_after_the_export(exporter)

    _assert_holds_alike(got=got, expected=expected, when=_AFTER)


@requirement("EXP-06", case("train-mode", needs=["modes"]), shares="export in training")
def test_the_model_runs_in_train_mode_as_it_did(exporter: Exporter, device: Device) -> None:
    _, model, _ = _exported_in_training(exporter)
    twin, probe, matcher = _training_model(exporter), exporter.samples.probe, _tightest(exporter)
    try:
        due = [_run(exporter, twin, probe) for _ in range(_CALLS)]
    except Raised:
        raise NotApplicable("In train mode, run_eager() cannot run the model.") from None
    arrange(exporter.adapter.set_training, model)

    got = [_run(exporter, model, probe) for _ in range(_CALLS)]

    when = f"{_AFTER}, in train mode"
    changes, due_changes = (
        sum(not matcher.is_same(r, runs[0]) for r in runs) for runs in (got, due)
    )
    # Dropout makes each run random, so only what chance cannot explain counts.
    if not changes and due_changes > 0.75 * _CALLS:
        raise Violation(f"outputs {when}: got the same in {_CALLS} calls, expected random ones")
    if not changes and not due_changes:
        matcher.assert_same(got=got[0], expected=due[0], when=when)
        state = _snapshot(exporter, twin)
        margins = {name: matcher.tolerance(array) for name, array in state.items()}
        assert_close(got=_snapshot(exporter, model), expected=state, tolerance=margins, when=when)


@requirement("EXP-06", case("trained-on"), shares="two exports")
def test_the_model_learns_what_it_would_have(exporter: Exporter, device: Device) -> None:
    if (twin := trained_twin(exporter)) is None:
        raise NotApplicable("The adapter's training_step() gives no way to train the model.")

    model = trained_after_its_export(exporter)

    when = f"{_AFTER} and a training step, against one that was only trained"
    _assert_computes_alike(exporter, model, twin, [exporter.samples.probe], when)


@requirement("EXP-06", case("failed", needs=["unexportable"]), seconds=2, shares="failed export")
@per_format()
def test_a_failed_export_leaves_the_model_alone(exporter: Exporter, form: Format) -> None:
    if form.name not in exporter.standard().paths:
        raise NotApplicable("The format fails on every model, which EXP-01 reports.")
    when = "of the caller's model after a failed export"
    model, twin = failed_alone(exporter, form).model, unexportable(exporter)

    pairs = [(model, twin)]
    if exporter.has("modes") and form == failing_formats(exporter)[0]:
        in_training = export_unexportable(exporter, [form], is_training=True).model
        pairs.append((in_training, unexportable(exporter, is_training=True)))

    for got, expected in ([_snapshot(exporter, each) for each in pair] for pair in pairs):
        _assert_holds_alike(got=got, expected=expected, when=when)
    _assert_computes_alike(exporter, model, twin, [exporter.samples.probe], when)


def _trains_differently(exporter: Exporter, form: Format) -> bool:
    probe = exporter.samples.probe
    try:
        outputs = _run(exporter, _training_model(exporter), probe)
    except Raised:
        return True
    return not exporter.matcher(form).is_same(outputs, exporter.samples.eager(probe))


@requirement("EXP-07", seconds=9, shares="export in training")
@per_format()
def test_exports_inference_from_train_mode(exporter: Exporter, form: Format) -> None:
    require(_trains_differently(exporter, form), "run_eager() does something else in train mode")
    exporter.require_loadable(form)

    export, _, _ = _exported_in_training(exporter)

    if form.name in export.paths:
        exporter.assert_serves_as_usual(form, export.path(form), "of an export from train mode")
