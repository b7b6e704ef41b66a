"""What Keras's `use_ema` does wrong, shown with Keras alone."""

import math
import os

import numpy as np
import pytest

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ["NO_GCE_CHECK"] = "true"

import keras

ONE = np.ones((1, 1), np.float32)
on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="The other back ends swap by copying."
)


class Model(keras.Model):
    def __init__(self, dtype="float32", **values):
        super().__init__()
        for name, value in values.items():
            value = np.array(value, ndmin=1)
            self.add_weight(value.shape, "zeros", dtype, name=name).assign(value)
        self.built = True

    def call(self, inputs):
        return inputs


def with_ema(model, momentum, **options):
    optimizer = keras.optimizers.SGD(0.0, use_ema=True, ema_momentum=momentum, **options)
    model.compile(optimizer, "mse")
    step(model)  # The first update is a copy.
    return model


def step(model):
    model.optimizer.apply([keras.ops.zeros_like(w) for w in model.weights], model.weights)


def average(model):
    return next(v for v in model.optimizer.variables if "average" in v.name).numpy()


def averaged_and_live(averaged, live):
    model = with_ema(Model(w=averaged), 0.9)
    model.weights[0].assign([live])
    return model


def evaluate(model, swap, action=lambda: None):
    caller = keras.callbacks.LambdaCallback(on_test_batch_begin=lambda batch, logs: action())
    model.evaluate(ONE, ONE, callbacks=[swap, caller], verbose=0)


def test_ema_05_a_constant_drifts():
    model = with_ema(Model(w=np.linspace(1, 2, 100)), 0.9)

    step(model)

    assert (average(model) != model.weights[0].numpy()).any()


def test_ema_06_a_nan_decay_is_accepted():
    assert np.isnan(average(with_ema(Model(w=1.0), math.nan)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_ema_14_a_half_precision_average_never_moves(dtype):
    model = with_ema(Model(dtype, w=1.0), 0.999)
    model.weights[0].assign([1.25])

    for _ in range(200):
        step(model)

    assert average(model) == 1


@on_tensorflow
def test_ema_16_evaluating_changes_the_average():
    model = averaged_and_live(1e-8, 1.0)

    evaluate(model, keras.callbacks.SwapEMAWeights())

    assert average(model) == 0


def test_ema_23_other_names_are_accepted_and_other_shapes_load_in_part(tmp_path):
    path = tmp_path / "other.weights.h5"
    with_ema(Model(a=7.0, b=7.0), 0.9).save_weights(path)
    renamed, reshaped = with_ema(Model(x=0.0, y=0.0), 0.9), with_ema(Model(a=0.0, b=[0, 0]), 0.9)

    renamed.load_weights(path)
    with pytest.raises(ValueError, match="could not be loaded"):
        reshaped.load_weights(path)

    assert average(renamed) == average(reshaped) == 7


@on_tensorflow
def test_ema_24_evaluating_changes_the_live_weights():
    model = averaged_and_live(1.0, 1e-8)

    evaluate(model, keras.callbacks.SwapEMAWeights())

    assert model.weights[0].numpy() == 0


def test_ema_25_an_exception_leaves_the_average_in_the_model():
    model = averaged_and_live(1.0, 2.0)

    with pytest.raises(ZeroDivisionError):
        evaluate(model, keras.callbacks.SwapEMAWeights(), lambda: 1 / 0)

    assert model.weights[0].numpy() == 1


def test_ema_26_predicting_during_evaluation_ends_the_swap():
    model, swap = averaged_and_live(1.0, 2.0), keras.callbacks.SwapEMAWeights()
    seen = []

    def predict():
        seen.append(model.weights[0].numpy().item())
        model.predict(ONE, callbacks=[swap], verbose=0)
        seen.append(model.weights[0].numpy().item())

    evaluate(model, swap, predict)

    assert seen == [1, 2]


def test_ema_28_it_updates_on_micro_batches():
    model = with_ema(Model(w=0.0), 0.5, gradient_accumulation_steps=2)
    step(model)
    model.weights[0].assign([1.0])

    step(model)
    step(model)

    assert (model.optimizer.iterations.numpy(), average(model)) == (2, 0.75)


def test_ema_34_weights_saved_during_evaluation_are_exchanged(tmp_path):
    model, path = averaged_and_live(1.0, 2.0), tmp_path / "during.weights.h5"
    evaluate(model, keras.callbacks.SwapEMAWeights(), lambda: model.save_weights(path))

    model.load_weights(path)

    assert (average(model), model.weights[0].numpy()) == (2, 1)
