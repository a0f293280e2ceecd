"""An eager call that is like an earlier one goes straight to its move."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import counting
from support import assert_stores, custom_calls

import jax_blocked as jb
from jax_blocked._moves.movement import Movement

X = counting(2, 6, 3)


@pytest.fixture
def planned(monkeypatch):
    """The moves that went through the Python of their functions."""
    moves, call = [], Movement.__call__
    monkeypatch.setattr(
        Movement, "__call__", lambda move, *xs, **kw: moves.append(move) or call(move, *xs, **kw)
    )
    return moves


def shuffled(x):
    return x.reshape(2, 2, -1, 3).swapaxes(1, 2).reshape(x.shape)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x: jb.shuffle(x, 2, axis=1), shuffled),
        (lambda x: jb.concatenate([x, x], 1), lambda x: np.concatenate([x, x], 1)),
        (lambda x: jb.split(x, [1], 1)[1], lambda x: x[:, 1:]),
        (lambda x: x[:, 1::2], lambda x: x[:, 1::2]),
        (lambda x: jb.pad(x, (1, 0)), lambda x: np.pad(x, (1, 0))),
        (lambda x: jb.dequantize(x, 0.5, 3), lambda x: (x - 3) / 2),
    ],
)
def test_a_second_call_plans_nothing(ours, plain, planned):
    first, second = (jb.to_blocked(x, "aBc4b") for x in (X, -X))
    assert_stores(ours(first), plain(X), "aBc4b")
    planned.clear()
    assert_stores(ours(second), plain(-X), "aBc4b")
    assert not planned


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
def test_scales_in_an_array(kind, planned):
    x = jnp.asarray(X)
    for first in range(20):  # JAX's may get the address of the one before.
        scales = kind(np.float32([first, 2, 3]))
        jb.dequantize(x, scales, axis=2)
        planned.clear()
        np.testing.assert_array_equal(jb.dequantize(-x, scales, axis=2), -X * [first, 2, 3])
        assert not planned
        kept = weakref.ref(scales)
        del scales
        assert kept() is None


def test_scales_that_change_in_place():
    x, scales = jnp.asarray(X), np.float32([1, 2, 3])
    for scales[0] in 1, 5, 1:
        np.testing.assert_array_equal(jb.dequantize(x, scales, axis=2), X * scales)


@pytest.mark.parametrize(
    ("ours", "plain"),
    [(jb.to_dense, lambda x: x), (lambda x: jb.shuffle(x, 2, axis=1), shuffled)],
)
def test_each_call_has_its_own_run_time_sizes(ours, plain, planned):
    for sizes in [1, 3], [2, 0]:
        x = jb.with_sizes(jb.to_blocked(X, "aBc4b"), {2: np.int32(sizes)})
        planned.clear()
        y = ours(x)
        assert bool(planned) == (sizes == [1, 3])
        mask = np.arange(3) < np.reshape(sizes, (2, 1, 1))
        np.testing.assert_array_equal(jb.to_dense(y), plain(X * mask))
        if isinstance(y, jb.BlockedArray):
            np.testing.assert_array_equal(y.sizes[2], sizes)


def test_arrays_of_one_stored_shape_are_told_apart():
    for channels in 6, 8:
        x = counting(2, channels, 3)
        assert_stores(jb.shuffle(jb.to_blocked(x, "aBc4b"), 2, axis=1), shuffled(x), "aBc4b")


def test_options_that_are_equal_but_of_other_types_or_bits():
    x = jnp.asarray(X)
    jb.shuffle(x, 2, axis=1)
    for groups, axis in (2.0, 1), (2, True):
        with pytest.raises(TypeError, match="must be an integer"):
            jb.shuffle(x, groups, axis=axis)
    for scale in 0.0, -0.0:
        assert np.signbit(jb.dequantize(x, scale)).all() == np.signbit(scale)


def test_a_weak_type_is_dropped_after_a_strong_one():
    for x in jnp.ones((2, 4)), jnp.full((2, 4), 1.0):
        assert not jb.to_blocked(x, "aB8b", dtype="float32").data.weak_type


def test_it_keeps_no_repeated_scales():
    jb.dequantize(
        jb.to_blocked(jnp.zeros(100_002, "int8"), "A16a"), [2, 4], axis=0, block_size=50_001
    )
    gc.collect()
    assert all(x.size != 100_002 for x in jax.live_arrays())


def test_a_list_that_has_changed():
    x, scales = jnp.asarray(X), [1.0, 2.0, 3.0]
    for scales[0] in 1.0, 5.0:
        np.testing.assert_array_equal(jb.dequantize(x, scales, axis=2), X * np.float32(scales))


def test_a_closed_over_array_follows_the_lowering():
    x = jnp.asarray(X)
    jb.shuffle(x, 2, axis=1)
    assert custom_calls(lambda: jb.shuffle(x, 2, axis=1)) == ["permute"]
    with jb.portable():
        assert not custom_calls(lambda: jb.shuffle(x, 2, axis=1))


def test_a_call_under_a_mesh_ties_no_later_one_to_it():
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("d",))):
        jb.dequantize(jnp.asarray(X), 7.0)
    np.testing.assert_array_equal(jb.dequantize(jax.device_put(X, jax.devices()[-1]), 7.0), 7 * X)


def test_it_keeps_no_array():
    x = jnp.ones((5, 14))
    y = jb.shuffle(x, 7, axis=1)
    kept = weakref.ref(x), weakref.ref(y)
    del x, y
    gc.collect()
    assert [array() for array in kept] == [None, None]


def test_a_lasting_scale_keeps_nothing_of_earlier_calls():
    x, scales = jnp.ones((2, 3), "int8"), jnp.float32([1, 2, 3])
    counts = []
    for _ in range(20):
        jb.dequantize(x, scales, jnp.zeros(3, "int8"), axis=1)
        counts.append(weakref.getweakrefcount(scales))
    assert counts[-1] == counts[1]


def test_a_deleted_scale_is_refused():
    x, scales = jnp.ones((2, 3), "int8"), jnp.float32([1, 2, 3])
    jb.dequantize(x, scales, axis=1)
    scales.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        jb.dequantize(x, scales, axis=1)
