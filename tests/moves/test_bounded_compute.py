"""Arithmetic, reductions and cuts of arrays with run-time sizes, against NumPy's masks."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bounded_support import bounded_arrays, poisoned, present, ragged
from hypothesis import assume, given
from hypothesis import strategies as st
from nn_support import assert_close, integers
from oracle import assert_same_bits, counting
from support import assert_stores, results

import jax_blocked as jb
from jax_blocked import Bounded as B

LENGTHS = np.array([2, 0, 5, 3], np.int32)
X = counting(4, 5, 6)
MASK = present(X.shape, {1: LENGTHS})


def check_with_gradient(ours, dense, x, sizes, tag, *weights):
    """`dense` takes the mask first, and gives zeros for what is absent."""
    mask = present(x.shape, sizes)

    def with_gradient(fun):
        def run(*arguments):
            y, pullback = jax.vjp(fun, *arguments)
            return y, pullback(jnp.asarray(integers(*y.shape)))

        return run

    def bounded(x, *weights):
        return jb.to_dense(ours(jb.with_sizes(jb.to_blocked(x, tag), sizes), *weights))

    expected = jax.jit(with_gradient(lambda *xs: dense(mask, *xs)))(x, *weights)
    for found in results(with_gradient(bounded), poisoned(x, sizes), *weights):
        assert_close(found, expected)


FORMULAS = [
    lambda x, w: x * 2 + w,
    lambda x, w: w / x - x * x,
    lambda x, w: abs(-x) ** 2 * w,
    lambda x, w: x**w,
    lambda x, w: (1 - x) / (x + w),
]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("tag", ["abc", "aCb4c"])
def test_arithmetic(formula, tag):
    def dense(mask, x, w):
        return formula(x, w) * mask

    check_with_gradient(formula, dense, X / 64, {1: LENGTHS}, tag, counting(6) / 4)


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS * 0])
def test_map_keeps_what_is_absent_out_of_all_gradients(lengths):
    def ours(xb, w):
        return xb.map(lambda x: jnp.log(x * w))

    def dense(mask, x, w):
        return jnp.log(x * w) * mask

    check_with_gradient(ours, dense, X, {1: lengths}, "aCb4c", np.float32(3))


@pytest.mark.parametrize("lengths", [[6, 0, 2, 0], [0, 0, 0, 0]])
@pytest.mark.parametrize("way", ["sharded", "vmap", "shard_map"])
def test_map_keeps_empty_examples_out_of_the_gradient(way, lengths):
    def total(w, x, lengths):
        # It has poles at both 0 and 1.
        xb = jb.with_sizes(x, {-2: lengths})
        return xb.map(lambda v: w * jnp.log(v * (v - 1))).sum((-2, -1))

    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    batch, lengths = jax.P("x"), np.int32(lengths)
    fun = {
        "sharded": total,
        "vmap": jax.vmap(total, (None, 0, 0)),
        "shard_map": jax.shard_map(
            total, mesh=mesh, in_specs=(jax.P(), batch, batch), out_specs=batch
        ),
    }[way]
    x = poisoned(np.full((4, 6, 5), 2, np.float32), {1: lengths})
    arguments = jax.device_put((x, lengths), jax.NamedSharding(mesh, batch))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda *xs: fun(*xs).sum()))(2.0, *arguments)
    assert gradient == pytest.approx(lengths.sum() * 5 * np.log(2))


def test_operands_broadcast_and_keep_the_bounds():
    xb = ragged(X, {1: LENGTHS})
    column = ragged(X[..., :1], {1: LENGTHS})
    for found, expected in [
        (xb * column, X * X[..., :1]),
        (X + xb, X * 2),
        (xb - xb.mean(-1, keepdims=True), X - X.mean(-1, keepdims=True)),
        (xb + X[:, :1], X + X[:, :1]),
    ]:
        assert found.shape == (4, B(0, 5), 6)
        assert_same_bits(found.sizes[1], LENGTHS)
        assert_close(found.to_dense(), expected * MASK)
    stacked = xb + counting(2, 1, 1, 1)
    assert stacked.shape == (2, 4, B(0, 5), 6)
    assert_close(stacked.to_dense(), (X + counting(2, 1, 1, 1)) * MASK)
    both = jb.with_sizes(X[0], {0: 2}, minimum={0: 1}) + jb.with_sizes(X[0], {1: 3})
    assert both.shape == (B(1, 5), B(0, 6))
    assert_close(both.to_dense(), 2 * X[0] * present((5, 6), {0: 2, 1: 3}))


@pytest.mark.parametrize(
    "combine", [operator.add, lambda a, b: jb.concatenate([a, b], 2)], ids=["+", "concatenate"]
)
def test_operands_must_agree(on_cpu, combine):
    @jax.jit
    def run(lengths):
        return combine(jb.with_sizes(X, {1: LENGTHS}), jb.with_sizes(X, {1: lengths})).to_dense()

    assert_same_bits(run(LENGTHS), combine(X * MASK, X * MASK))
    with pytest.raises(jax.errors.JaxRuntimeError, match="sizes 3 and 4 along axis 1"):
        run(np.int32([2, 0, 5, 4])).block_until_ready()


@pytest.mark.slow
@given(st.data(), bounded_arrays(), st.sampled_from(["sum", "mean", "max", "min"]), st.booleans())
def test_reductions(data, case, name, keepdims):
    x, sizes, tag, batch_ndim = case
    axes = data.draw(st.sets(st.integers(0, x.ndim - 1)))
    if any(axis < batch_ndim for axis in axes):  # Otherwise their sizes would have to agree.
        axes |= set(sizes)
    axes = tuple(axes)

    def dense(mask, x):
        some = mask.any(axes, keepdims=keepdims)
        if name == "mean":
            counts = np.maximum(mask.sum(axes, keepdims=keepdims), 1)
            return (x * mask).sum(axes, keepdims=keepdims) / counts
        start = {"sum": 0, "max": -np.inf, "min": np.inf}[name]
        found = getattr(jnp, name)(x, axes, keepdims=keepdims, where=mask, initial=start)
        return jnp.where(some, found, 0)

    def ours(xb):
        some = present(x.shape, sizes).any(axes, keepdims=keepdims)
        return jnp.where(some, jb.to_dense(getattr(xb, name)(axes, keepdims)), 0)

    check_with_gradient(ours, dense, integers(*x.shape), sizes, tag)


@pytest.mark.parametrize("tag", [None, "aCb4c"])
def test_reductions_count_only_what_is_present(tag):
    xb = ragged(-X, {1: LENGTHS}, tag)
    rows = [-example[:length] for example, length in zip(X, LENGTHS) if length]
    for name, of_nothing in {"sum": 0, "mean": np.nan, "max": -np.inf, "min": np.inf}.items():
        expected = np.insert([getattr(row, name)(0) for row in rows], 1, of_nothing, 0)
        np.testing.assert_allclose(getattr(xb, name)(1), expected, 1e-6)
        np.testing.assert_allclose(getattr(xb, name)(), getattr(-X[MASK], name)(), 1e-6)
        assert getattr(xb, name)(2).shape == (4, B(0, 5))
        assert_close(getattr(xb, name)(2).to_dense(), getattr(-X, name)(2) * MASK[..., 0])
    assert xb.astype(np.int8).max((1, 2))[1] == -128
    assert np.mean(xb) == xb.mean()


def test_reducing_the_batch_alone_needs_one_size(on_cpu):
    assert_same_bits(ragged(X, {1: 2}).sum(0).to_dense(), X.sum(0) * present((5, 6), {0: 2}))
    with pytest.raises(jax.errors.JaxRuntimeError, match="must agree"):
        ragged(X, {1: LENGTHS}).sum(0).to_dense().block_until_ready()


@pytest.mark.slow
@given(st.data(), bounded_arrays())
def test_split_concatenate_and_index_along_static_axes(data, case):
    x, sizes, tag, _ = case
    static = [axis for axis in range(x.ndim) if axis not in sizes]
    assume(static)
    axis = data.draw(st.sampled_from(static))
    cut, part = data.draw(st.integers(0, x.shape[axis])), data.draw(st.slices(x.shape[axis]))
    index = (slice(None),) * axis + (part,)

    def moves(xb):
        joined = jb.concatenate(jb.split(xb, [cut], axis)[::-1], axis)
        return joined, joined.mask(), xb[index], xb[index].mask()

    mask = present(x.shape, sizes)
    for joined, joined_mask, picked, picked_mask in results(moves, ragged(x, sizes, tag)):
        assert_stores(joined, np.roll(x * mask, -cut, axis), tag)
        assert_same_bits(joined_mask, np.roll(mask, -cut, axis))
        assert_stores(picked, (x * mask)[index], tag)
        assert_same_bits(picked_mask, mask[index])


@pytest.mark.parametrize(
    "index", [2, np.s_[::-2], np.s_[..., 3], np.s_[1:, None, :, 4:], np.s_[None, 3, :, -1]]
)
@pytest.mark.parametrize("tag", ["abc", "aCb4c"])
def test_indexing(index, tag):
    check_with_gradient(lambda xb: xb[index], lambda m, x: (x * m)[index], X, {1: LENGTHS}, tag)
    assert_same_bits(ragged(X, {1: LENGTHS}, tag)[index].mask(), MASK[index])


def test_concatenated_examples_keep_their_sizes(lowering):
    joined = jb.concatenate([ragged(X, {1: LENGTHS}), X[:1], ragged(X[:2], {2: 4})], 0)
    assert joined.shape == (7, B(0, 5), B(0, 6))
    assert joined.sizes[1].tolist() == [2, 0, 5, 3, 5, 5, 5]
    assert joined.sizes[2].tolist() == [6] * 5 + [4] * 2
    expected = np.concatenate([X * MASK, X[:1], X[:2] * (np.arange(6) < 4)])
    assert_same_bits(joined.to_dense(), expected)


def test_a_static_part_is_cropped_to_the_others(lowering):
    joined = jb.concatenate([X, ragged(X, {1: LENGTHS})], 2)
    assert_same_bits(joined.to_dense(), np.tile(X * MASK, 2))


def test_mask():
    assert_same_bits(ragged(X, {1: LENGTHS}, "aCb4c").mask(), MASK)
    assert_same_bits(jb.to_blocked(X, "aCb4c").mask(), np.ones(X.shape, bool))


def test_sizes_broadcast_to_the_batch():
    x, heights = counting(2, 3, 4, 5), np.array([[1], [3]])
    xb = jb.with_sizes(x, {2: heights, 3: [[5, 0, 2]]})
    assert_same_bits(xb.to_dense(), x * present(x.shape, {2: heights, 3: [[5, 0, 2]]}))
    assert jb.to_blocked(jb.with_sizes(x, {2: heights}), "nChw8c").sizes[2].tolist() == [1, 3]
    with pytest.raises(jb.ShapeError, match=r"batch shape \(2, 3\)"):
        jb.with_sizes(x, {2: [1, 3]})


@pytest.mark.parametrize("mode", ["clip", " Clip"])
def test_clip(lowering, mode):
    xb = jb.with_sizes(X, {1: [-3, 0, 9, 2**40]}, minimum={1: 1}, mode=mode)
    assert xb.sizes[1].tolist() == [1, 1, 5, 5]
    assert jb.with_sizes(xb, {1: 3}, mode=mode).sizes[1].tolist() == [1, 1, 3, 3]


def test_a_mapped_loop_runs_on_for_finished_examples(on_cpu):
    def prefix_sums(count, mode):
        def body(carry):
            i, total = carry
            return i + 2, total + jb.with_sizes(counting(4), {0: i + 1}, mode=mode).sum()

        return jax.lax.while_loop(lambda carry: carry[0] < 4, body, (count, 0.0))[1]

    starts = jnp.array([0, 3])
    assert jax.vmap(lambda n: prefix_sums(n, "clip"))(starts).tolist() == [7, 10]
    with pytest.raises(jax.errors.JaxRuntimeError, match='mode="clip"'):
        jax.vmap(lambda n: prefix_sums(n, "raise"))(starts).block_until_ready()
