"""The one law, op(blocked) == op(dense), over random layouts, shapes, dtypes and chains."""

import jax
import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DTYPES,
    assert_holds,
    assert_stores,
    custom_calls,
    dirty,
    divisors,
    regroupings,
    results,
    shapes,
    tags,
)

import jax_blocked as jb


@given(st.data(), shapes(), DTYPES)
def test_reorder(data, shape, dtype):
    x = oracle.random_bits(shape, dtype)
    source, target = data.draw(tags(len(shape))), data.draw(tags(len(shape)))
    for xb, dense in results(
        lambda xb: (jb.to_blocked(xb, target), xb.to_dense()), dirty(x, source)
    ):
        assert_stores(xb, x, target)
        oracle.assert_same_bits(dense, x)


@given(st.data(), shapes(), DTYPES, st.booleans())
def test_shuffle(data, shape, dtype, inverse):
    x, tag = oracle.random_bits(shape, dtype), data.draw(tags(len(shape)))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    groups = data.draw(divisors(shape[axis]))
    for yb in results(lambda xb: jb.shuffle(xb, groups, axis=axis, inverse=inverse), dirty(x, tag)):
        assert_stores(yb, oracle.shuffle(x, groups, axis, inverse), tag)


@given(st.data(), shapes(), DTYPES)
def test_parts(data, shape, dtype):
    x, tag = oracle.random_bits(shape, dtype), data.draw(tags(len(shape)))
    axis = data.draw(st.integers(0, len(shape) - 1))
    cuts = sorted(data.draw(st.lists(st.integers(0, shape[axis]), max_size=3)))
    groups = data.draw(divisors(shape[axis]))
    pieces = np.split(x, cuts, axis)
    shuffled = np.split(oracle.shuffle(x, groups, axis), cuts, axis)

    def moves(whole, parts):
        joined = jb.concatenate(parts, axis)
        return joined, *jb.split(whole, cuts, axis), *jb.shuffle_parts(parts, groups, axis=axis)

    for found in results(moves, dirty(x, tag), [dirty(piece, tag) for piece in pieces]):
        for actual, expected in zip(found, [x, *pieces, *shuffled], strict=True):
            assert_stores(actual, expected, tag)


@pytest.mark.slow
@given(st.data(), shapes(), DTYPES)
def test_reshape(data, shape, dtype):
    x, target = oracle.random_bits(shape, dtype), data.draw(regroupings(shape))
    xb, tag = dirty(x, data.draw(tags(len(shape)))), data.draw(tags(len(target)))

    def moves(xb):
        chosen = jb.reshape(xb, target, layout=tag)
        return jb.reshape(xb, target), chosen, jb.reshape_like(chosen, xb)

    for default, chosen, back in results(moves, xb):
        assert_holds(default, x.reshape(target))
        assert_holds(chosen, x.reshape(target))
        assert_holds(back, x)
        assert (chosen.layout, back.layout) == (jb.Layout(tag), xb.layout)


@pytest.mark.slow
@given(st.data(), shapes())
def test_a_view_keeps_the_bytes(data, shape):
    x, target = oracle.counting(*shape), data.draw(regroupings(shape))
    xb = dirty(x, data.draw(tags(len(shape))))
    try:
        viewed = [target, jb.view(xb, target)]
    except jb.LayoutError:
        viewed = None
    # Adding a 1-axis always has a view, so every example checks at least one.
    at = data.draw(st.integers(0, len(shape)))
    widened = (*shape[:at], 1, *shape[at:])
    for target, view in filter(None, [viewed, [widened, jb.view(xb, widened)]]):
        assert_holds(view, x.reshape(target))
        assert np.asarray(view.data).tobytes() == np.asarray(xb.data).tobytes()
        assert custom_calls(lambda xb, target=target: jb.view(xb, target), xb) == []


def draw_step(data, shape):
    """An operation on blocked arrays, and its meaning in NumPy."""
    kind = data.draw(st.sampled_from(["reorder", "shuffle", "reshape", "transpose"]))
    if kind == "reorder":
        tag = data.draw(tags(len(shape)))
        return lambda xb: jb.to_blocked(xb, tag), lambda x: x
    if kind == "shuffle":
        axis = data.draw(st.integers(0, len(shape) - 1))
        groups = data.draw(divisors(shape[axis]))
        return lambda xb: jb.shuffle(xb, groups, axis=axis), lambda x: oracle.shuffle(
            x, groups, axis
        )
    if kind == "reshape":
        target = data.draw(regroupings(shape))
        return lambda xb: jb.reshape(xb, (-1, *target[1:])), lambda x: x.reshape(target)
    axes = data.draw(st.permutations(range(len(shape))))
    return lambda xb: jb.transpose(xb, axes), lambda x: x.transpose(axes)


@pytest.mark.slow
@given(st.data(), shapes())
def test_chains_under_vmap_and_vjp(data, shape):
    x = oracle.counting(2, *shape)
    expected, steps = list(x), []
    for _ in range(data.draw(st.integers(1, 4))):
        step, meaning = draw_step(data, expected[0].shape)
        expected = [meaning(example) for example in expected]
        steps.append(step)
    axis = data.draw(st.integers(0, len(shape)))

    def chain(x):
        for step in steps:
            x = step(x)
        return jb.to_dense(x)

    def there_and_back(x):
        y, pullback = jax.vjp(jax.vmap(chain, axis), x)
        return y, *pullback(y)  # The transpose of a permutation is its inverse.

    mapped = np.moveaxis(x, 0, axis)
    for y, back in results(there_and_back, mapped):
        oracle.assert_same_bits(y, np.stack(expected))
        oracle.assert_same_bits(back, mapped)
