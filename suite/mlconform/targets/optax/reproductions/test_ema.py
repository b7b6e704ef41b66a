"""What optax.ema does wrong, shown with Optax alone."""

import jax.numpy as jnp
import optax


def averaged(decay, *values):
    ema = optax.ema(decay)
    state = ema.init(values[0])
    for each in values:
        average, state = ema.update(each, state)
    return average


def test_ema_05_the_average_of_a_constant_differs_from_it():
    constant = jnp.linspace(1, 4, 512)

    assert (averaged(0.9, *[constant] * 30) != constant).any()


def test_ema_06_a_negative_decay_overshoots():
    assert averaged(-0.5, jnp.zeros(1), jnp.ones(1)) == 2


def test_ema_14_a_bfloat16_average_of_ones_is_far_from_one():
    assert averaged(0.999, *[jnp.ones(1, jnp.bfloat16)] * 2000) < 0.6


def test_ema_19_a_tensor_that_shrinks_is_broadcast():
    assert averaged(0.9, jnp.ones(4), jnp.ones(1)).shape == (4,)
