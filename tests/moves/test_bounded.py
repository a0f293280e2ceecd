import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from bounded_support import bounded_arrays, elements, present, ragged
from hypothesis import assume, given
from hypothesis import strategies as st
from oracle import assert_same_bits, counting
from support import assert_stores, custom_calls, divisors, results, tags

import jax_blocked as jb
from jax_blocked import Bounded as B

LENGTHS = np.array([2, 0, 5, 3], np.int32)


def test_shape_and_sizes():
    xb = jb.with_sizes(counting(4, 5, 6), {-2: 3, 2: [1, 2, 3, 4]}, minimum={1: np.int64(2)})
    assert xb.shape == (4, B(2, 5), B(0, 6))
    assert xb.sizes[0] == 4
    assert_same_bits(xb.sizes[1], np.full(4, 3, np.int32))
    assert_same_bits(pickle.loads(pickle.dumps(xb)).sizes[2], np.arange(1, 5, dtype=np.int32))


def test_pack_and_unpack_with_one_compilation(lowering):
    x, traces = counting(4, 5, 3), []

    @jax.jit
    def pack(x, lengths):
        traces.append(None)
        xb = jb.with_sizes(x, {1: lengths})
        packed = jb.reshape(xb, (-1, 3))
        return packed, jb.reshape_like(packed, xb)

    for lengths in (LENGTHS, LENGTHS * 0, LENGTHS * 0 + 5):
        mask = present(x.shape, {1: lengths})
        packed, unpacked = pack(np.where(mask, x, np.float32("nan")), lengths)
        assert (packed.shape, packed.sizes[0]) == ((B(0, 20), 3), lengths.sum())
        assert_same_bits(packed.data, np.pad(x[mask], (0, (~mask).sum())).reshape(20, 3))
        assert_same_bits(unpacked.data, x * mask)
    assert len(traces) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "sizes", "target", "expected"),
    [
        ((4, 5, 6), {1: LENGTHS}, (0, -1), (4, B(0, 30))),
        ((4, 5, 6), {1: LENGTHS}, (4, 2, -1), (4, 2, B(0, 15))),
        ((4, 5, 6), {1: LENGTHS}, (0, 0, 2, 3), (4, B(0, 5), 2, 3)),
        ((4, 5, 6), {1: LENGTHS}, (2, -1, 6), (2, B(0, 10), 6)),
        ((4, 5, 6), {1: LENGTHS}, (3, 20), (3, 20)),
        ((4, 5, 1), {1: [5, 5, 4, 4]}, (-1, 3), (B(0, 6), 3)),
        ((4, 5, 6), {1: 3}, (-1, 0, 2), (12, B(0, 5), 2)),
        ((4, 5, 6), {1: 3, 2: LENGTHS}, (-1, 0), (B(0, 24), B(0, 5))),
        ((4, 5, 6), {1: LENGTHS, 2: 4}, (0, -1, 2), (4, B(0, 15), 2)),
        ((2, 2, 5), {2: LENGTHS.reshape(2, 2)}, (0, -1), (2, B(0, 10))),
        ((2, 2, 5), {2: LENGTHS.reshape(2, 2)}, (-1, 0), (B(0, 10), 2)),
        ((2, 2, 5), {2: LENGTHS.reshape(2, 2)}, (4, 1, 0), (4, 1, B(0, 5))),
        ((2, 2, 5), {2: LENGTHS.reshape(2, 2)}, (5, -1), (5, B(0, 4))),
        ((1, 4, 4), {1: 2, 2: 3}, (0, -1, 1, 1), (1, B(0, 16), 1, 1)),
        ((4, 4, 1), {0: 2, 1: 3}, (1, 0, -1), (1, B(0, 4), B(0, 4))),
        ((8, 3), {0: 4}, (2, 6), (2, 6)),
        ((0, 5, 6), {1: 2}, (-1, 6), (0, 6)),
        ((0, 5, 6), {1: 2}, (0, -1), (0, B(0, 30))),
    ],
)
def test_reshape(lowering, shape, sizes, target, expected):
    x = counting(*shape)
    xb = ragged(x, sizes)
    assert jax.eval_shape(lambda xb: jb.reshape(xb, target), xb).shape == expected

    @jax.jit
    def there_and_back(xb):
        result = jb.reshape(xb, target)
        return result, jb.reshape_like(result, xb)

    result, back = there_and_back(xb)
    assert_same_bits(elements(result), x[present(shape, sizes)])
    assert_same_bits(back.data, x * present(shape, sizes))


def test_views_of_bounded_arrays():
    xb = ragged(counting(4, 5, 32), {1: LENGTHS}, "abC16c")
    assert custom_calls(lambda xb: jb.view(xb, (0, 0, 2, 16)), xb) == []
    with pytest.raises(jb.LayoutError, match="Use reshape"):
        jb.view(xb, (-1, 32))


@pytest.mark.slow
def test_layouts_that_own_more_or_fewer_axes(lowering):
    x = counting(2, 5, 4, 3)
    xb = jb.to_blocked(ragged(x, {2: 3}), "nChw4c")
    assert xb.sizes[2].shape == (2,)
    assert_stores(xb, x * present(x.shape, {2: 3}))
    assert jb.to_blocked(xb, "nchw").sizes[2].shape == (2, 5)
    flat = jb.reshape(xb, (0, -1), layout="BA2a4b")
    assert_same_bits(elements(flat), x[:, :, :3].ravel())


@pytest.mark.slow
@given(st.data(), bounded_arrays())
def test_reorder_shuffle_and_transpose(data, case):
    x, sizes, tag, batch_ndim = case
    static = [axis for axis in range(x.ndim) if axis not in sizes]
    assume(static)
    axis = data.draw(st.sampled_from(static))
    groups, other = data.draw(divisors(x.shape[axis])), data.draw(tags(x.ndim, batch_ndim))
    axes = [*range(batch_ndim), *data.draw(st.permutations(range(batch_ndim, x.ndim)))]
    cropped = x * present(x.shape, sizes)

    def moves(xb):
        shuffled = jb.shuffle(xb, groups, axis=axis)
        return jb.to_blocked(xb, other), shuffled, shuffled.transpose(axes).to_dense()

    for reordered, shuffled, transposed in results(moves, ragged(x, sizes, tag)):
        assert_stores(reordered, cropped, other)
        assert_stores(shuffled, oracle.shuffle(cropped, groups, axis), tag)
        assert_same_bits(transposed, oracle.shuffle(cropped, groups, axis).transpose(axes))


@pytest.mark.slow
@given(st.data(), bounded_arrays())
def test_flatten_and_its_gradient(data, case):
    x, sizes, tag, batch_ndim = case
    kept = data.draw(st.integers(0, batch_ndim))
    other, mask = data.draw(tags(kept + 1, kept)), present(x.shape, sizes)
    expected = np.zeros((*x.shape[:kept], math.prod(x.shape[kept:])), np.float32)
    for index in np.ndindex(x.shape[:kept]):
        expected[index][: mask[index].sum()] = x[index][mask[index]]

    def moves(stored):
        def flatten(stored):
            xb = jb.with_sizes(jb.from_buffer(stored, x.shape, tag), sizes)
            return jb.reshape(xb, (0,) * kept + (-1,), layout=other).to_dense()

        flat, pullback = jax.vjp(flatten, stored)
        return flat, *pullback(flat)

    for flat, back in results(moves, oracle.store(np.where(mask, x, np.nan), tag, np.nan)):
        assert_same_bits(flat, expected)
        assert_same_bits(back, oracle.store(x * mask, tag))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_many_tiny_examples_move_at_their_full_extent(on_cpu, dtype):
    x, sizes = counting(100, 3, 6) % 100, {1: np.arange(100) % 4}
    xb, cropped = ragged(x, sizes).astype(dtype), (x * present(x.shape, sizes)).astype(dtype)
    assert custom_calls(jb.to_dense, xb) == []
    assert_stores(jb.to_blocked(xb, "aCb4c"), cropped)
    assert_stores(jb.shuffle(xb, 2, axis=2), oracle.shuffle(cropped, 2, 2))
    assert_stores(jb.split(xb, [1], 2)[1], cropped[..., 1:])
    assert_stores(xb[..., ::-2], cropped[..., ::-2])
    assert_stores(jb.quantize(xb, 1.0, 0, dtype=np.int8), cropped.astype(np.int8))


def test_a_portable_pack_with_a_symbolic_batch_takes_linear_memory():
    def pack(x, lengths):
        return jb.reshape(jb.with_sizes(x, {1: lengths}), (-1, 2)).data

    x, lengths = counting(4000, 16, 2), np.arange(4000, dtype=np.int32) % 17
    with jb.portable():
        specs = jax.export.symbolic_args_specs((x, lengths), ("b, ...", "b"))
        compiled = (
            jax.jit(jax.export.export(jax.jit(pack))(*specs).call).lower(x, lengths).compile()
        )
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * x.nbytes
    expected = x[present(x.shape[:2], {1: lengths})]
    assert_same_bits(compiled(x, lengths)[: len(expected)], expected)


def test_vmap_and_scan_map_sizes_with_the_data(lowering):
    x = counting(4, 5, 3)
    expected = (x * present(x.shape, {1: LENGTHS})).reshape(4, 15)

    def flatten(xb):
        return jb.reshape(jb.to_blocked(xb, "Ab2a"), -1)

    for result in (
        jax.vmap(flatten)(ragged(x, {1: LENGTHS})),
        jax.lax.map(flatten, ragged(x, {1: LENGTHS})),
        jax.vmap(lambda x, n: flatten(jb.with_sizes(x, {0: n})), (1, 0))(x.swapaxes(0, 1), LENGTHS),
    ):
        assert_same_bits(result.data, expected)
        assert_same_bits(result.sizes[1], LENGTHS * 3)
    prefixes = jax.vmap(lambda n: jb.with_sizes(x[0], {0: n}).to_dense())(LENGTHS)
    assert_same_bits(prefixes, x[0] * present(x.shape, {1: LENGTHS}))


def test_higher_order_derivatives(lowering):
    def cubes(x):
        return (jb.reshape(jb.with_sizes(x, {1: [1, 2]}), -1).to_dense() ** 3).sum()

    hessian = jax.jit(jax.hessian(cubes))(counting(2, 2)).reshape(4, 4)
    assert_same_bits(hessian, np.diag(np.float32([6, 0, 18, 24])))


def bounded(size, **options):
    return jb.with_sizes(counting(8, 3), {0: size}, **options)


@pytest.mark.parametrize(
    ("fun", "bad", "good", "message"),
    [
        (bounded, -1, 0, r"-1 .*0\.\.8"),
        (bounded, 9, 8, r"9 .*0\.\.8"),
        (bounded, np.uint32(2**32 - 1), np.uint32(2), r"0\.\.8"),
        (lambda n: bounded(n, minimum={0: 2}), 1, 2, r"1 .*2\.\.8"),
        (lambda n: jb.with_sizes(bounded(4), {0: n}), 5, 3, r"5 .*0\.\.4"),
        (lambda n: jb.reshape(bounded(n), (-1, 2)), 5, 4, "15.* 2"),
        (lambda n: jb.reshape(bounded(n), (-1, 9)), 4, 3, "12.* 9"),
        (lambda n: jb.reshape(bounded(n), (2, 6)), 5, 4, "15.* 12"),
        (lambda n: jb.reshape_like(bounded(n), bounded(2)), 3, 2, "9.* 6"),
        (lambda n: jb.to_blocked(jb.with_sizes(counting(2, 8), {1: [3, n]}), "ba"), 7, 3, "7.* 3"),
    ],
)
def test_bad_sizes_fail_the_call_and_the_next_one_works(on_cpu, fun, bad, good, message):
    jitted = jax.jit(lambda n: fun(n).to_dense())
    jitted(good)  # From now on, calls take jit's fast path.
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jitted(bad).block_until_ready()
    with jb.portable():
        expected = jitted(good)
        assert jitted(bad).shape == expected.shape
    assert_same_bits(jitted(good), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda xb: jb.shuffle(xb, 1, axis=1), jb.ShapeError, "run-time sizes"),
        (lambda xb: jb.concatenate([xb, xb], 1), jb.ShapeError, "axis 1.*run-time sizes"),
        (lambda xb: jb.shuffle_parts([xb, xb], 2, axis=1), jb.ShapeError, "run-time sizes"),
        (lambda xb: jb.split(xb, [2], 1), jb.ShapeError, "run-time sizes"),
        (lambda xb: xb[:, 0], jb.ShapeError, "axis 1.*run-time sizes"),
        (lambda xb: xb[:, ::-1], jb.ShapeError, "run-time sizes"),
        (lambda xb: jb.pad(xb, {2: 1}), jb.ShapeError, "run-time sizes"),
        (lambda xb: jb.with_sizes(xb, {2: 1}, mode="wrap"), ValueError, "'raise' or 'clip'"),
        (lambda xb: jb.transpose(xb, (1, 0, 2)), jb.LayoutError, "batch axis"),
        (lambda xb: jb.reshape(xb, xb.shape), TypeError, "reshape_like"),
        (lambda xb: jb.reshape_like(xb, np.zeros(121)), jb.ShapeError, "different numbers"),
        (lambda xb: jax.vmap(jb.to_dense, 2)(xb), jb.LayoutError, "in_axes=2"),
        (lambda xb: jax.tree.map(jnp.sin, xb).to_dense(), jb.ShapeError, "int32"),
        (lambda xb: jb.with_sizes(xb, {2: 1.5}), TypeError, "integer"),
        (lambda xb: jb.with_sizes(xb, {2: None}), TypeError, "integer"),
        (lambda xb: jb.with_sizes(xb, {2: [1, [2]]}), jb.ShapeError, "no array"),
        (lambda xb: jb.reshape_like(xb, np.zeros((0, 3))), jb.ShapeError, "different numbers"),
        (lambda xb: jb.with_sizes(xb, {2: True}), TypeError, "integer"),
        (lambda xb: jb.with_sizes(xb, {2: [1, 2]}), jb.ShapeError, r"batch shape \(4,\)"),
        (lambda xb: jb.with_sizes(xb, {2: 1, -1: 1}), jb.ShapeError, "twice"),
        (lambda xb: jb.with_sizes(xb, {3: 1}), jb.ShapeError, "out of range"),
        (lambda xb: jb.with_sizes(xb, {2: 1}, minimum={0: 1}), jb.ShapeError, "not in sizes"),
        (lambda xb: jb.with_sizes(xb, {2: 1}, minimum={2: 7}), jb.ShapeError, r"0\.\.6"),
        (lambda xb: jb.with_sizes(xb, LENGTHS), TypeError, "map axes"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(ragged(counting(4, 5, 6), {1: LENGTHS}))


def test_counts_are_checked_without_kernels_too(on_cpu):
    def regroup(length):
        return jb.with_sizes(jnp.ones((2, 8), "int4"), {1: length}).reshape(0, 6).to_dense()

    assert regroup(6).tolist() == [[1] * 6] * 2
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"4 .*6"):
        regroup(4).block_until_ready()


def test_tangents_have_no_sizes():
    x = counting(2, 3)
    _, tangent = jax.jvp(lambda x: jb.with_sizes(x, {1: 2}), (x,), (x,))
    with pytest.raises(jb.ShapeError, match="tangent"):
        tangent.to_dense()


@pytest.mark.parametrize("target", [(0, -1), (-1, 2), (2, 6)])
def test_eval_shape_shows_the_inferred_bounds(target):
    xb = bounded(4, minimum={0: 1})
    expected = jb.infer_reshape((B(1, 8), 3), target)
    assert jax.eval_shape(lambda xb: jb.reshape(xb, target), xb).shape == expected
