"""A bad size is an error wherever one can be raised, and otherwise NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from oracle import assert_same_bits, counting
from support import CHECKIFY_SEES_SIZES

import jax_blocked as jb

X = counting(2, 8, 3)


def bounded(size, x=X):
    """Only the second example's size is in doubt."""
    return jb.with_sizes(x, {1: jnp.stack([4, size])})


def mostly_slow(names, *quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]


CASES = {
    "negative": (bounded, -1, 0, r"size -1 of axis 1 is outside 0\.\.8"),
    "too long": (bounded, 9, 8, r"size 9 of axis 1 is outside 0\.\.8"),
    "grown": (lambda n: jb.with_sizes(bounded(3), {1: n}), 4, 3, r"4 .*0\.\.3"),
    "indivisible": (lambda n: bounded(n).reshape(0, -1, 2), 5, 4, "15 .* 2"),
    "less than a row": (lambda n: bounded(n).reshape(0, -1, 6), 1, 2, "3 .* 6"),
    "packed": (lambda n: bounded(n).reshape(-1, 2), 1, 2, "15 .* 2"),
    "static target": (lambda n: bounded(n).reshape(0, 2, 6), 5, 4, "15 .* 12"),
    "like": (lambda n: jb.reshape_like(bounded(n), bounded(0)), 3, 0, r"9 .* 0\.\.0"),
    "operands": (lambda n: bounded(n) + bounded(2), 3, 2, "sizes 2 and 3"),
    "merged": (lambda n: jb.to_blocked(bounded(n), "bac"), 7, 4, "sizes 7 and 4"),
}


@pytest.mark.parametrize("case", mostly_slow(CASES, "negative", "indivisible", "static target"))
def test_the_portable_lowering_raises_or_gives_nan(case):
    fun, bad, good, message = CASES[case]

    def run(size):
        result = fun(size)
        return result.to_dense(), result.sum()

    expected = run(good)
    with jb.portable():
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            run(bad)
        checked = jax.jit(checkify.checkify(run))
        error, results = checked(bad)
        assert np.isnan(results[1]).any()
        if CHECKIFY_SEES_SIZES:
            with pytest.raises(checkify.JaxRuntimeError, match=message):
                error.throw()
        assert checked(good)[0].get() is None
        jitted = jax.jit(run)
        assert all(np.isnan(result).any() for result in jitted(bad))
        for found, due in zip(jitted(good), expected):
            assert_same_bits(found, due)


KERNEL = np.ones((3, 3, 2), np.float32)
READERS = {
    "max": lambda r, w: (r * w).max(1),
    "mean": lambda r, w: (r * w).mean(1),
    "flatten": lambda r, w: (r * w).reshape(0, -1).sum(1),
    "mask": lambda r, w: jnp.sum((r * w).to_dense(), (1, 2), where=r.mask()),
    "integers": lambda r, w: (r.astype(np.int32)[..., 1:] * w).sum(1),
    "mean of integers": lambda r, w: r.astype(np.int32).mean(1) * w,
    "bf16": lambda r, w: jb.to_blocked((r * w).astype(jnp.bfloat16), "aCb4c").to_dense(),
    "map": lambda r, w: r.map(lambda v: v * w).sum(1),
    "map_rows": lambda r, w: jb.map_rows(lambda row: row * w, r).sum(1),
    "conv": lambda r, w: jb.nn.conv(r, KERNEL * w, strides=2).sum(1),
}


@pytest.mark.parametrize("reader", mostly_slow(READERS, "max", "mask", "conv"))
def test_nan_reaches_all_that_reads_the_example_and_no_other(reader):
    @jax.jit
    def run(size):
        y, pullback = jax.vjp(lambda w: READERS[reader](bounded(size), w), 2.0)
        return y.astype(np.float32), *pullback(jnp.ones_like(y))

    with jb.portable():
        (y, gradient), (expected, finite) = run(9), run(8)
    assert np.isnan(y[1]).all() and np.isnan(gradient) and np.isfinite(finite)
    assert_same_bits(y[0], expected[0])


@pytest.mark.skipif(not CHECKIFY_SEES_SIZES, reason="this JAX hides our checks from checkify")
def test_checkify_sees_through_vmap_and_scan():
    def totals(sizes):
        return jax.lax.map(jax.vmap(lambda n: bounded(n).sum()), sizes)

    with jb.portable():
        error, _ = jax.jit(checkify.checkify(totals))(np.int32([[1, 2], [11, 3]]))
    assert "size 11 of axis 1" in error.get()


@pytest.mark.skipif(not CHECKIFY_SEES_SIZES, reason="this JAX hides our checks from checkify")
def test_checkify_without_jit_returns_the_error():
    with jb.portable():
        error, total = checkify.checkify(lambda n: bounded(n).sum())(9)
    assert "size 9 of axis 1" in error.get() and np.isnan(total)


def test_a_check_is_no_effect():
    with jb.portable():
        assert not jax.make_jaxpr(bounded)(1).effects


@pytest.mark.parametrize(
    "size", [2**32 + 1, -(2**40), [1, 2**63 - 1], np.uint64(2**64 - 1), np.uint32([1, 2**32 - 1])]
)
def test_a_size_past_int32_is_reported_as_given(lowering, size):
    message = rf"size {np.ravel(size)[-1]} of axis 1 is outside 0\.\.8"
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jb.with_sizes(X, {1: size})
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(lambda x: jb.with_sizes(x, {1: size}))(X)
    with jax.enable_x64(), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jb.with_sizes(X, {1: jnp.asarray(size)})


@pytest.mark.parametrize(
    "make",
    [
        lambda ndim: jb.with_sizes(np.ones((1,) * ndim), {0: 1}),
        lambda ndim: jb.with_sizes(np.ones(2), {0: 1}).reshape(0, *[1] * (ndim - 1)),
        lambda ndim: jb.with_sizes(np.ones(2), {0: 1})[:, *[None] * (ndim - 1)],
    ],
)
def test_a_bounded_array_owns_at_most_26_axes(make):
    assert make(26).ndim == 26
    with pytest.raises(jb.ShapeError, match=r"27 .*limit of 26"):
        make(27)


def test_the_mean_of_nothing_has_no_nan_in_its_derivatives():
    lengths = np.int32([2, 0])

    def loss(x, w):
        means = (jb.with_sizes(x, {1: lengths}) * w).mean(1)
        return (jnp.where(lengths[:, None] > 0, means, 0) ** 2).sum()

    def cropped(x, w):
        return ((x[0, :2] * w).mean(0) ** 2).sum()

    for derivative in jax.grad, jax.hessian:
        found, expected = (jax.jit(derivative(f, (0, 1)))(X, 2.0) for f in (loss, cropped))
        jax.tree.map(np.testing.assert_allclose, found, expected)
    tangent = jax.jvp(lambda x: jb.with_sizes(x, {1: lengths}).mean(1), (X,), (X,))[1]
    assert tangent[1].tolist() == [0, 0, 0]
