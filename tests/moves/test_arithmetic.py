"""map, the operators, and the reductions, against the same on dense arrays."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nn_support import assert_close, integers, with_gradients
from support import dirty, shapes, tags

import jax_blocked as jb

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
X = integers(1, 7, 2, 2) + 3


def nonzero(*shape, seed=0):
    return integers(*shape, seed=seed) + 3


@pytest.mark.slow
@settings(max_examples=16)
@given(st.data(), shapes(), st.sampled_from(OPERATORS))
def test_operators_broadcast_logically(data, shape, op):
    dense, operands = [], []
    kinds = data.draw(st.sampled_from([(True, True), (True, False), (False, True)]))
    for seed, blocked in enumerate(kinds):
        kept = shape[data.draw(st.integers(0, len(shape) - blocked)) :]
        x = nonzero(*(data.draw(st.sampled_from([size, size, 1])) for size in kept), seed=seed)
        dense.append(np.asarray(x))
        operands.append(dirty(x, data.draw(tags(x.ndim))) if blocked else np.asarray(x))
    layout = operands[kinds.index(True)].layout
    dy = integers(*np.broadcast_shapes(*(x.shape for x in dense)))
    y, gradients = with_gradients(op)(dirty(dy, layout.tag(dy.ndim)), *operands)
    assert y.layout == layout
    assert_close((y, gradients), with_gradients(op)(dy, *dense))


@settings(max_examples=12)
@given(st.data(), shapes(), st.sampled_from(["sum", "mean"]), st.booleans())
def test_reductions(data, shape, name, keepdims):
    axes = st.integers(-len(shape), -1)
    axis = data.draw(st.none() | axes | st.lists(axes, unique=True).map(tuple))
    x, reduce = integers(*shape), operator.methodcaller(name, axis, keepdims=keepdims)
    dy = integers(*np.shape(reduce(x)))
    run = with_gradients(lambda x: reduce(x))
    y, gradients = run(dy, dirty(x, data.draw(tags(x.ndim))))
    assert isinstance(y, jax.Array)
    assert_close((y, gradients), run(dy, x))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, jnp.bfloat16, np.complex64])
def test_dtypes_follow_jax(dtype):
    x = jnp.asarray(integers(3, 300) > -2).astype(dtype)
    xb = jb.to_blocked(x, "aB16b")
    functions = [lambda x: x.sum(1), lambda x: x.mean(), lambda x: x * 2, lambda x: x / 2.0]
    for function in [*functions, lambda x: abs(x**2).max(1)]:
        actual, expected = jax.jit(function)(xb), function(x)
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(
            *(np.asarray(a).astype(complex) for a in (actual, expected)), 1e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("other", [2, 2.0, np.float32(2), np.full(1, 2.0), jnp.full(1, 2.0), [2]])
def test_a_single_value_scales_every_channel(other, wrap):
    for function in (lambda xb: other * xb, lambda xb: xb * other, lambda xb: -xb / other * -4):
        y = wrap(function)(dirty(X, "aBcd8b"))
        assert isinstance(y, jb.BlockedArray)
        assert_close(y, X * 2)


@pytest.mark.parametrize(
    "function",
    [lambda x, y: abs(-x) ** y, lambda x, y: (x - 9) ** -2 * y, lambda x, y: y**x + 2**x],
)
def test_powers_and_abs(function):
    x, y = X % 2 + 1, nonzero(7, 1, 1) % 3 + 1
    found = with_gradients(function)(dirty(X, "aBcd8b"), dirty(x, "aBcd8b"), y)
    assert_close(found, with_gradients(function)(X, x, y))


@pytest.mark.parametrize(
    ("name", "axis", "tag"),
    [("max", None, "aBcd8b"), ("max", (1, -1), "ABcd4b2a4b"), ("min", 2, "aBCd4b3c")],
)
def test_extremes_and_their_ties(name, axis, tag):
    x = np.array(-X if name == "max" else X)  # Zeros from the padding would win.
    x[:, :, :, 0] = -np.inf if name == "max" else np.inf
    reduce = operator.methodcaller(name, axis, keepdims=name == "min")
    dy, run = nonzero(*np.shape(reduce(x))), with_gradients(lambda x: reduce(x))
    assert_close(run(dy, dirty(x, tag)), run(dy, x))


def test_the_gradient_of_a_nan_extreme_is_nan():
    x = np.float32([[1, np.nan, 2, 1, 1], [1, 0, 2, 1, 2]])
    gradient = jax.grad(lambda xb: xb.max(1).sum())(jb.to_blocked(x, "aB4b"))
    expected = np.float32([[np.nan] * 5 + [0] * 3, [0, 0, 0.5, 0, 0.5, 0, 0, 0]])
    np.testing.assert_array_equal(gradient.data.reshape(2, 8), expected)


def test_map_keeps_padding_zero():
    assert_close(dirty(X, "aBcd8b").map(jnp.exp), jnp.exp(X))
    assert_close(dirty(X, "aBcd8b").map(lambda v: v > 3), X > 3)
    assert_close(dirty(X, "aBcd8b").map(lambda v: 1.0), np.ones_like(X))
    assert dirty(X[:0], "aBcd8b").map(jnp.exp).shape == (0, 7, 2, 2)


def test_map_puts_no_nan_into_the_gradient_of_a_closure():
    def fn(v, w):
        return w * jnp.log(v) + w / (v - 1)

    x, w = X + 1, np.float32(2)
    actual = with_gradients(lambda xb, w: xb.map(lambda v: fn(v, w)))(
        dirty(X, "aBcd8b"), dirty(x, "aBcd8b"), w
    )
    assert_close(actual, with_gradients(fn)(X, x, w))


def test_under_vmap():
    def function(x, scale):
        return (1 - x * scale).sum(0)

    x, scales = integers(3, 7, 2, 2), integers(3, 7, 1, 1)
    assert_close(jax.vmap(function)(dirty(x, "aBcd8b"), scales), jax.vmap(function)(x, scales))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_stays_sharded(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu"))
    x, scale = integers(8, 7, 2, 2), integers(7, 1, 1)

    def function(x):
        xb = jb.to_blocked(x, "nChw8c")
        return (xb.map(jnp.abs) * scale + xb).mean((1, 2)), (xb**2).max(1)

    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, jax.P("data"))
        compiled = jax.jit(function).lower(sharded).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(sharded), ((np.abs(x) * scale + x).mean((1, 2)), (x**2).max(1)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda xb: xb.map(jax.nn.softmax), TypeError, "one scalar"),
        (lambda xb: xb.map(lambda v: v * jnp.ones(8)), TypeError, "one scalar"),
        (lambda xb: xb.map(lambda v: (v, v)), TypeError, "one scalar"),
        (lambda xb: xb + np.ones(8), jb.ShapeError, "do not broadcast"),
        (lambda xb: xb + "1", TypeError, "got str"),
        (lambda xb: xb.sum(4), jb.ShapeError, "out of range"),
        (lambda xb: xb.mean((1, -3)), jb.ShapeError, "twice"),
        (lambda xb: xb[:, :0].max(), jb.ShapeError, "axis 1.*is empty"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(jb.to_blocked(X, "nChw8c"))
