"""The fused activations and their derivatives, against f64 over all of f32."""

import functools
import math

import jax
import numpy as np
import pytest
from scipy import special

from jax_blocked._nn.image import image_form
from jax_blocked._nn.norms import Identity
from jax_blocked._nn.post_ops import Activation, PostOps
from jax_blocked._nn.primitive import run as run_stages
from jax_blocked._nn.stages import Stage

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("on_cpu")]

SLOPE = float(np.float32(-2.3))


def gated(x, argument, rate):
    """x * sigmoid(argument), and the terms of its derivative."""
    gate = special.expit(argument)
    return x * gate, gate, x * rate * gate * special.expit(-argument)


def gelu(x):
    factor = math.sqrt(8 / math.pi)
    return gated(x, factor * (x + 0.044715 * x**3), factor * (1 + 3 * 0.044715 * x**2))


def exact_gelu(x):
    return x * special.ndtr(x), special.ndtr(x), x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)


def hard_swish(x):
    gate = np.clip(x + 3, 0, 6) / 6
    # JAX finds the kinks after rounding x + 3.
    return x * gate, gate, np.where((x > -3) & (np.float32(x) + 3 < 6), x / 6, 0)


TRUTHS = {
    "leaky_relu": lambda x: (np.where(x >= 0, x, SLOPE * x), np.where(x >= 0, 1, SLOPE)),
    "hard_swish": hard_swish,
    "sigmoid": lambda x: (special.expit(x), special.expit(x) * special.expit(-x)),
    "silu": lambda x: gated(x, x, 1),
    "gelu": gelu,
    "exact_gelu": exact_gelu,
}


def values_and_slopes(name, x):
    """Of a vector whose length is a multiple of 16."""
    stage = Stage(Identity(image_form((x.size // 16,), 16)), PostOps([Activation(name, SLOPE)]))
    op = functools.partial(run_stages, (stage,))

    def both(x):
        y, pullback = jax.vjp(lambda x: op(x.reshape(1, -1, 16))[0].ravel(), x)
        return y, *pullback(np.ones(x.size, np.float32))

    return map(np.asarray, jax.jit(both)(x))


@pytest.mark.parametrize("name", TRUTHS)
def test_within_a_few_ulp(name, isa):
    every = np.arange(0, 2**32, 40_009, dtype=np.uint32).view(np.float32)
    normal = every[(abs(every) > 1e-37) & (abs(every) < 1e38)]
    x = np.concatenate([normal, np.linspace(-110, 110, 2**16), np.linspace(-15, 15, 2**17)])
    x = np.float32(x[x.size % 16 :])
    value, *terms = TRUTHS[name](np.float64(x))
    y, slope = values_and_slopes(name, x)
    # Like JAX's, factors are flushed to zero below 1e-38.
    ulp, flushed = np.finfo(np.float32).eps, 2e-36
    assert (abs(y - value) <= 4 * ulp * abs(value) + flushed).all()
    assert (abs(slope - sum(terms)) <= 5 * ulp * sum(map(abs, terms)) + 2 * flushed).all()


@pytest.mark.parametrize("name", ["relu", "relu6", *TRUTHS])
def test_infinities_nan_and_kinks_are_jaxs(name, isa):
    x = np.resize(np.float32([np.inf, -np.inf, np.nan, 0, -0.0, 3, -3, 6, 1e9, -1e9]), 16)
    function = {
        "leaky_relu": lambda x: jax.nn.leaky_relu(x, SLOPE),
        "exact_gelu": lambda x: jax.nn.gelu(x, approximate=False),
    }.get(name) or getattr(jax.nn, name)
    expected = jax.jit(jax.vmap(jax.value_and_grad(function)))(x)
    for found, wanted in zip(values_and_slopes(name, x), expected):
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-5)
