"""Running the averaged model: equal tensors do not make an equal model."""

from mlconform.checking import Array, Arrays, Device, assert_close, case, each, requirement
from mlconform.contracts.ema.harness.average_under_test import Subject
from mlconform.contracts.ema.harness.ema import Ema
from mlconform.contracts.ema.harness.live_model import LiveModel
from mlconform.contracts.ema.harness.model_tensors import layer
from mlconform.contracts.ema.harness.scenario_features import refusal_allowed
from mlconform.contracts.ema.protocol import Network, Schedule
from mlconform_fixtures.datasets import random_samples

INPUTS = random_samples(6, (4,))
NETWORKS = ("mixed", "weight_norm", "spectral_norm_hook")
# Spectral norm makes one per forward pass in training. These leave less than float32's rounding.
POWER_ITERATIONS = 40


def runnable(ema: Ema, device: Device, network: Network) -> LiveModel:
    model = ema.model(layer(), device)
    model.add_network(network)
    return model


def parameters_at(model: LiveModel, step: int) -> dict[str, Array]:
    buffers = {tensor.name for tensor in model.tensors if tensor.role == "buffer"}
    return {name: values for name, values in model.values_at(step).items() if name not in buffers}


def train(ema: Ema, subject: Subject, blends: int) -> None:
    """Real forward passes move the buffers, unless a swap could soundly show either value."""
    for _ in subject.steps(blends):
        subject.model.write(parameters_at(subject.model, subject.calls + 1))
        if ema.conventions.float_buffers != "kept":
            subject.model.predict(INPUTS, training=True)
        subject.update(subject.model.read())


def holding_the_average(ema: Ema, subject: Subject, network: Network) -> LiveModel:
    """A new model that is given the average, and the live values of what that does not track."""
    model = runnable(ema, subject.model.device, network)
    values = subject.model.read() | subject.read_declared()
    model.write({t.name: values[t.name] for t in model.tensors if not t.tied_to})
    return model


def predictions(subject: Subject, way: str) -> Arrays:
    if way == "averaged_model":
        return subject.predict(INPUTS)
    outputs: dict[str, Array] = {}
    subject.evaluate(lambda: outputs.update(subject.model.predict(INPUTS)))
    return outputs


def assert_predicts(got: Arrays, expected: Arrays, when: str) -> None:
    tolerance = 1e-4 * float(abs(expected["output"]).max())
    assert_close(got=got, expected=expected, tolerance=tolerance, when=when)


@requirement(
    "EMA-38",
    *(
        case(f"{way}-{network}", needs=[way], way=way, network=network)
        for way in ("swap", "averaged_model")
        for network in NETWORKS
    ),
)
def test_predicts_with_the_average(ema: Ema, device: Device, way: str, network: Network) -> None:
    def assert_runs(subject: Subject, when: str) -> None:
        subject.model.write(parameters_at(subject.model, subject.calls + 1000))
        live = subject.model.predict(INPUTS)
        due = holding_the_average(ema, subject, network).predict(INPUTS)
        compared = "compared with a new model that holds the average"
        assert_predicts(predictions(subject, way), due, f"of the averaged model {when}, {compared}")
        afterwards = f"of the live model, after the averaged model has run {when}"
        assert_predicts(subject.model.predict(INPUTS), live, afterwards)

    with refusal_allowed():
        original = ema.attach(runnable(ema, device, network), Schedule(0.9))
    # Twice, because what is cached is right the first time.
    for _ in range(2):
        with refusal_allowed():
            train(ema, original, blends=2)
        assert_runs(original, original.when)
    if ema.has("state"):
        restored = ema.attach(runnable(ema, device, network), Schedule(0.9))
        with refusal_allowed():
            restored.load(ema.saved(original))
        restored.take_the_place_of(original)
        restored.model.write(original.model.read())
        assert_runs(restored, "after a load")
        train(ema, restored, blends=1)
        assert_runs(restored, f"after a load, {restored.when}")


@requirement("EMA-39", *each("network", ["spectral_norm", "spectral_norm_hook"]))
def test_spectral_norm_still_normalises(ema: Ema, device: Device, network: Network) -> None:
    """The weight only grows, so the live vectors fit its average too, once they have converged."""
    model = runnable(ema, device, network)
    model.write(weights := parameters_at(model, 1))
    with refusal_allowed():
        subject = ema.attach(model, Schedule(0.9))
        subject.settle(model.read())
        model.write({name: 2 * values for name, values in weights.items()})
        for _ in range(POWER_ITERATIONS):
            model.predict(INPUTS, training=True)
        subject.hold(model.read(), blends=2)
    twin = holding_the_average(ema, subject, network)
    got = twin.predict(INPUTS)
    for _ in range(POWER_ITERATIONS):
        twin.predict(INPUTS, training=True)
    when = "of a model that holds the average, compared with one whose singular vectors fit it"
    assert_predicts(got, twin.predict(INPUTS), when)
