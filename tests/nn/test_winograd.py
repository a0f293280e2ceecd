"""Winograd's algorithm, forced on, against lax in f64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nn_support import assert_close, dense_conv, dirty_image
from support import tuned

import jax_blocked as jb

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("on_cpu")]


@pytest.fixture(autouse=True)
def forced():
    with tuned(winograd_percent=0):
        yield


def passes(function, x, kernel, dy):
    y, pullback = jax.vjp(function, x, kernel)
    return y, *pullback(dy)


def compare(x, kernel, padding, seed, dtype=np.float64):
    """Ours, and lax's in `dtype` rounded to f32."""
    rank = kernel.ndim - 2
    shape = jax.eval_shape(lambda: dense_conv(x, kernel, padding=padding)).shape
    dy = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    with jax.enable_x64():
        wide = (dtype(array) for array in (x, kernel, dy))
        expected = passes(lambda x, k: dense_conv(x, k, padding=padding), *wide)
    ours = jax.jit(
        lambda *arrays: passes(lambda x, k: jb.nn.conv(x, k, padding=padding).to_dense(), *arrays)
    )
    y, dx, dkernel = ours(dirty_image(x, rank), kernel, dy)
    return (y, dx.to_dense(), dkernel), tuple(map(np.float32, expected))


def drawn(seed):
    rng = np.random.default_rng(seed)
    depth, (inputs, outputs) = [(3,), (), ()][seed % 3], rng.choice([3, 16, 21, 70], 2)
    x = rng.normal(size=(2, *depth, *rng.integers(3, 12, 2), inputs)).astype(np.float32)
    kernel = rng.normal(size=(*depth, 3, 3, inputs, outputs)).astype(np.float32)
    return x, kernel, rng.integers(0, 3, (x.ndim - 2, 2)).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_all_three_passes(seed, isa):
    assert_close(*compare(*drawn(seed), seed))


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [0, 1], ids=["image", "kernel"])
def test_what_is_not_finite_stays_in_place(operand, value, isa):
    *arrays, padding = drawn(1)
    arrays[operand].flat[arrays[operand].size // 3] = value
    # In f64, lax skips the padding that it multiplies in f32.
    for actual, expected in zip(*compare(*arrays, padding, 1, np.float32)):
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_sums_near_overflow_stay_finite():
    x, kernel = np.full((1, 8, 8, 16), 3e38, np.float32), np.full((3, 3, 16, 16), 1e-3, np.float32)
    kernel[:, :, 0] *= -1
    assert_close(jb.nn.conv(x, kernel), dense_conv(x, kernel))


@pytest.mark.parametrize("seed", range(6))
def test_a_window_of_zeros_gives_zero(seed, isa):
    x, kernel, padding = drawn(seed)
    x *= np.random.default_rng(seed).random(x.shape) < 1 / kernel[..., 0].size
    (y, *_), (expected, *_) = compare(x, kernel, padding, seed)
    assert_close(y, expected)
    assert 0.1 < (expected == 0).mean() < 0.9
    np.testing.assert_array_equal(y == 0, expected == 0)


def test_the_highest_precision_rules_it_out():
    x, kernel, _ = drawn(1)
    with tuned(winograd_percent=10**6):
        direct = jb.nn.conv(x, kernel).to_dense()

    def is_direct(y):
        return bool(jnp.all(jb.to_dense(y) == direct))

    assert not is_direct(jb.nn.conv(x, kernel)) and not is_direct(
        jb.optimize(dense_conv)(x, kernel)
    )
    assert is_direct(jb.nn.conv(x, kernel, precision="highest"))
    for name in "highest", "float32":
        with jax.default_matmul_precision(name):
            assert is_direct(jb.nn.conv(x, kernel)) and is_direct(
                jb.optimize(dense_conv)(x, kernel)
            )


def test_results_repeat():
    x, kernel, _ = drawn(2)
    with tuned(thread_operations=1, winograd_squares=2, kept_weight_floats=0, gradient_squares=2):
        first, *others = (compare(x, kernel, "SAME", 0)[0] for _ in range(3))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)
