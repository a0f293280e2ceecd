"""Indexing and pad, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from oracle import assert_same_bits, counting
from support import DTYPES, assert_stores, custom_calls, dirty, results, shapes, tags

import jax_blocked as jb

X = counting(2, 20, 3, 4)


@given(st.data(), shapes(), DTYPES)
@pytest.mark.any_jax
def test_indexing_and_its_transpose(data, shape, dtype):
    x, tag = oracle.random_bits(shape, dtype), data.draw(tags(len(shape)))
    index = data.draw(basic_indices(shape, allow_newaxis=True).filter(lambda i: i is not Ellipsis))
    expected, scattered = np.asarray(x[index]), np.zeros_like(x)
    scattered[index] = expected

    def there_and_back(xb):
        yb, pullback = jax.vjp(lambda xb: xb[index], xb)
        return yb, None if dtype == np.int8 else pullback(yb)[0]

    for yb, back in results(there_and_back, dirty(x, tag)):
        assert_stores(yb, expected)
        if back is not None:
            assert_stores(back, scattered, tag)


@given(st.data(), shapes(), DTYPES)
@pytest.mark.any_jax
def test_pad(data, shape, dtype):
    x, tag = oracle.random_bits(shape, dtype), data.draw(tags(len(shape)))
    width = st.sampled_from([0, 0, 0, 1, 2, 5])
    widths = [data.draw(st.tuples(width, width)) for _ in shape]
    for yb in results(lambda xb: jb.pad(xb, widths), dirty(x, tag)):
        assert_stores(yb, np.pad(x, widths), tag)


@pytest.mark.parametrize(
    ("index", "tag"),
    [
        (np.s_[1], "Abc16a"),
        (np.s_[:, 3:4], "aBcd16b"),
        (np.s_[:, np.int8(-1)], "abc"),
        (np.s_[:, :, np.array(1), None], "aBcd16b"),
        (np.s_[None, ..., jnp.array(0)], "abCd16c"),
        (np.s_[:, None, :: -(10**30), 5:], "abCde16c"),
        (np.s_[-99 : np.int64(99), 17:2:-3, ..., None], "aBcde16b"),
        (np.s_[0, 1, 2, 3], ""),
        ((), "aBcd16b"),
    ],
    ids=str,
)
def test_axes_that_remain_keep_their_blocks(index, tag):
    yb = dirty(X, "aBcd16b")[index]
    assert yb.layout == jb.Layout(tag or "a")
    assert_stores(yb, np.asarray(X[index]))


@pytest.mark.parametrize(
    "widths", [1, (2,), [1, 2], ((1, 2),), [[1], [2]], np.int8([[0, 1], [2, 0]]), np.int64(1)]
)
@pytest.mark.any_jax
def test_forms_of_widths(widths):
    x = counting(2, 3)
    assert_same_bits(jb.pad(x, widths), np.pad(x, widths))


def test_widths_by_axis_and_empty_arrays():
    assert_same_bits(jb.pad(X, {-1: (1, 0), 1: 2}), np.pad(X, [(0, 0), (2, 2), (0, 0), (1, 0)]))
    assert_stores(jb.pad(dirty(X[:0], "aBcd8b"), 1), np.pad(X[:0], 1))
    assert jb.pad(3, 1) == 3


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.float8_e8m0fnu, np.bool_])
def test_odd_dtypes(lowering, dtype):
    x = (X % 2 + 1).astype(dtype)
    expected = np.pad(x.view(np.uint8), 1).view(dtype)[:, ::-3]
    yb = jax.jit(lambda x: jb.pad(jb.to_blocked(x, "nChw8c"), 1)[:, ::-3])(x)
    assert_same_bits(
        np.asarray(yb.data).view(np.uint8), oracle.store(expected.view("u1"), "aBcd8b")
    )


def test_at_most_one_call():
    xb = jb.to_blocked(X, "nChw4c")
    assert custom_calls(lambda xb: (xb[None, :, ..., None], xb[:2], jb.pad(xb, 0)), xb) == []
    assert custom_calls(lambda xb: (xb[None, 1, ::-2, 0], jb.pad(xb, 1)), xb) == ["slice"] * 2
    mapped = jax.vmap(jax.vmap(lambda x: jb.pad(x, (1, 2)), 1), 2)
    assert custom_calls(mapped, X) == ["slice"]
    assert_same_bits(mapped(X), np.pad(X.transpose(2, 1, 0, 3), [(0, 0)] * 2 + [(1, 2)] * 2))


def test_derivatives_of_every_order(lowering):
    def loss(module, x):
        y = module.pad(jb.to_blocked(x, "Ab4a") if module is jb else x, (1, 2))[::-2, 2]
        return jnp.sum(jb.to_dense(y) ** 3)

    found, expected = (jax.jit(jax.hessian(loss, 1), static_argnums=0) for _ in range(2))
    np.testing.assert_array_equal(found(jb, counting(5, 3)), expected(jnp, counting(5, 3)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda xb: xb[:, 20], IndexError, "index 20 is out of range for axis 1 of size 20"),
        (lambda xb: xb[-3], jb.ShapeError, "index -3 is out of range"),
        (lambda xb: xb[0, 0, 0, 0, 0], IndexError, "too many"),
        (lambda xb: xb[..., 0, ...], IndexError, "one ellipsis"),
        (lambda xb: xb[(None,) * 61], IndexError, "limit of 64"),
        (lambda xb: xb[::0], ValueError, "step"),
        (lambda xb: xb[[0, 1]], TypeError, "no array index.*to_dense"),
        (lambda xb: xb[:, jnp.arange(2)], TypeError, "no array index"),
        (lambda xb: xb[True], TypeError, "no boolean index"),
        (lambda xb: xb[X > 0], TypeError, "no boolean index"),
        (lambda xb: xb[1.0], TypeError, "must be an integer, got float"),
        (lambda xb: xb[:"1"], TypeError, "must be an integer, got str"),
        (lambda xb: jax.jit(lambda i: xb[i])(0), TypeError, "traced"),
        (lambda xb: jax.jit(lambda i: xb[i:])(0), TypeError, "traced"),
        (lambda xb: jb.with_sizes(xb, {1: 2})[:, 0], jb.ShapeError, "run-time sizes.*apply"),
        (lambda xb: jb.pad(jb.with_sizes(xb, {1: 2}), 1), jb.ShapeError, "run-time sizes"),
        (lambda xb: jb.pad(xb, (1, -1)), jb.ShapeError, "negative"),
        (lambda xb: jb.pad(xb, [(1, 1)] * 3), jb.ShapeError, "each of the 4 axes"),
        (lambda xb: jb.pad(xb, [(1, 1), 1]), jb.ShapeError, "each of the 4 axes"),
        (lambda xb: jb.pad(xb, {1: 1, -3: 1}), jb.ShapeError, "twice"),
        (lambda xb: jb.pad(xb, 1.5), TypeError, "must be an integer"),
        (lambda xb: jb.pad(xb, 10**30), jb.ShapeError, "limit"),
        (lambda xb: jax.jit(lambda n: jb.pad(xb, (n, 0)))(1), TypeError, "traced"),
    ],
)
@pytest.mark.any_jax
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(jb.to_blocked(X, "nChw8c"))


def test_an_element_converts_to_a_number():
    xb = jb.to_blocked(np.arange(12.0).reshape(2, 6) / 2, "aB4b")
    assert (float(xb[1, 3]), int(xb[1, 3])) == (4.5, 4)
    for misuse in float, reversed:
        with pytest.raises(TypeError):
            misuse(xb)
