"""Post-ops apply in the program's order. The oracle takes one step at a time in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental import checkify
from rewrite_support import assert_unchanged, conv, normal, run_rewritten, steps
from support import optimized_jit

import jax_blocked as jb

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("on_cpu")]

CHANNELS = 20
# Each ends in a kernel that takes an epilogue.
LAYERS = {
    "winograd": lambda x: conv(conv(x, 64)),
    "product": lambda x: conv(x, taps=2),
    "pointwise": lambda x: conv(x, taps=1),
    "depthwise": lambda x: conv(x, feature_group_count=CHANNELS),
    "wide depthwise": lambda x: conv(x, taps=5, feature_group_count=CHANNELS),
    "pool": lambda x: linen.max_pool(conv(x), (2, 2), padding="SAME"),
    "resize": lambda x: jax.image.resize(conv(x, stride=2), x.shape, "linear"),
    "layer norm": lambda x: linen.RMSNorm(use_scale=False).apply({}, conv(x)),
}


def vector(value):
    return np.full(CHANNELS, value, np.float32)


# The post-ops, and their operands from the layer's result.
PROGRAMS = {
    "minimum": (lambda y, low, s: (y - low) * s, lambda y: (y.min((0, 1, 2)), vector(1 / 3))),
    "infinite scale": (lambda y, b, s: (y + b) * s, lambda y: (vector(0.5), vector(np.inf))),
    "overflowing scales": (
        lambda y, tiny, a, b, c: y * tiny * a * b * c,
        lambda y: map(vector, (1e-25, 1e25, 1e25, 1e-30)),
    ),
    "cancelling residual": (lambda y, r, b: (y + r) + b, lambda y: (-y, vector(1e-20))),
    "cancelling biases": (lambda y, a, b: y + a + b, lambda y: (vector(1e9), vector(-1e9))),
    "images": (lambda y, r, b: (y * r - r) * r, lambda y: (np.float32(2) ** np.round(y), y)),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_each_step_is_taken_in_turn(layer, isa):
    x = normal(2, 12, 10, CHANNELS)
    y = np.asarray(jax.jit(jb.optimize(LAYERS[layer]))(x))
    for program, operands_of in PROGRAMS.values():
        operands = list(operands_of(y))

        def function(x, *operands, program=program):
            return program(LAYERS[layer](x), *operands)

        names = [step.split("+")[0] for step in steps(function, x, *operands)]
        assert "normalize" not in names and "+" in steps(function, x, *operands)[-2]
        found = optimized_jit(jb.optimize(function))(x, *operands)
        np.testing.assert_array_equal(found, program(y, *operands))


def test_a_list_of_post_ops_has_its_gradient():
    def function(x, a, b):
        y = conv(x)
        z = jax.nn.relu((conv(y) + a - b) * a + b + y) * b - a
        z = jax.nn.silu((z * y - y) * a * b) + y
        return conv(((z - z.mean((1, 2), keepdims=True)) * a * b + a) * a, taps=1)

    arguments = normal(2, 6, 5, CHANNELS), normal(CHANNELS), normal(CHANNELS, seed=1)
    assert steps(function, *arguments)[2].startswith(
        "conv+bias+center+scale+bias+residual+relu+scale"
    )
    assert_unchanged(function, *arguments, tolerance=1e-4)


def test_a_list_that_is_too_long_goes_on_in_another_pass():
    def function(x, a):
        y = conv(x)
        for _ in range(10):
            y = jax.nn.relu(y * a + a)
        return conv(y)

    assert_unchanged(function, normal(2, 6, 5, CHANNELS), normal(CHANNELS))


@pytest.mark.parametrize(
    "function",
    [lambda y: lax.acosh(y * y + 1), lambda y: y**-2, lambda y: y * np.inf, lambda y: y**-1.0],
)
def test_padding_trips_no_check(function):
    checked = checkify.checkify(
        jb.optimize(lambda x: function(jnp.abs(conv(x)))), checkify.float_checks
    )
    assert run_rewritten(checked, normal(1, 4, 4, 3))[0].get() is None
