import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_same_bits, counting
from support import assert_stores, custom_calls, dirty

import jax_blocked as jb


def test_order_and_gradient(lowering):
    x = jnp.arange(6.0)
    y, pullback = jax.vjp(lambda x: jb.shuffle(x, 2, axis=0), x)
    assert y.tolist() == [0, 3, 1, 4, 2, 5]
    assert pullback(x)[0].tolist() == [0, 2, 4, 1, 3, 5]
    assert jb.shuffle(x, np.int32(2), axis=np.int8(-1), inverse=True).tolist() == [0, 2, 4, 1, 3, 5]


def test_odd_number_of_blocks(lowering):
    xb = jb.to_blocked(jnp.arange(12).reshape(1, 12, 1, 1), "nChw4c")
    assert jb.shuffle(xb, 2, axis=1).data.ravel().tolist() == [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("tag", ["abcd", "acdb", "aBcd8b", "aBcd16b"])
def test_network_shapes(isa, tag, dtype):
    for channels, groups in [(116, 2), (240, 3), (272, 4), (384, 8)]:
        x = oracle.random_bits((2, channels, 7, 7), dtype)
        assert_stores(jb.shuffle(dirty(x, tag), groups, axis=1), oracle.shuffle(x, groups, 1), tag)


@pytest.mark.parametrize("groups", [0, -2, 3])
def test_groups_that_do_not_divide(groups):
    with pytest.raises(jb.ShapeError, match=f"shuffle: .*size 2 of axis 1, got {groups}"):
        jb.shuffle(counting(1, 2, 4), groups, axis=1)


def test_bad_arguments():
    x = counting(2, 4)
    with pytest.raises(jb.ShapeError, match="axis 2 is out of range"):
        jb.shuffle(x, 2, axis=2)
    with pytest.raises(TypeError, match="groups must be an integer"):
        jb.shuffle(x, 2.0, axis=1)
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda groups: jb.shuffle(x, groups, axis=1))(2)
    with pytest.raises(TypeError, match="axis"):
        jb.shuffle(x, 2)


def test_concatenate_takes_the_first_blocked_layout_and_promotes(lowering):
    xs = [counting(2, 3, 5, dtype=np.int8), counting(2, 7, 5), counting(2, 0, 5), counting(2, 6, 5)]
    joined = jb.concatenate([xs[0], dirty(xs[1], "aBc4b"), xs[2], dirty(xs[3], "acB8b")], -2)
    assert_stores(joined, np.concatenate(xs, 1), "aBc4b")
    dense = jb.concatenate(tuple(xs), 1)
    assert isinstance(dense, jax.Array)
    assert_same_bits(dense, np.concatenate(xs, 1))


@pytest.mark.parametrize(
    "cuts", [1, np.int64(3), [], [5], np.array([1, 1, 7]), (-3,), [4, 99], [7, 2], [-99, 3]]
)
def test_split_follows_numpy(lowering, cuts):
    x = counting(2, 9, 3)
    parts, expected = jb.split(dirty(x, "aBc4b"), cuts, 1), np.split(x, cuts, 1)
    assert isinstance(parts, tuple)
    for part, want in zip(parts, expected, strict=True):
        assert_stores(part, want, "aBc4b")


def test_shuffle_parts_is_one_pass():
    xs = [dirty(counting(2, 58, 3, 3), "aBcd16b")] * 2
    assert custom_calls(lambda xs: jb.shuffle_parts(xs, 2, axis=1), xs) == ["permute"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: jb.concatenate([], 0), jb.ShapeError, "got 0"),
        (lambda x: jb.concatenate(x, 0), TypeError, "list or tuple"),
        (lambda x: jb.concatenate([x, x[:1]], 1), jb.ShapeError, r"\(2, 6\) and \(1, 6\)"),
        (lambda x: jb.concatenate([x, x[0]], 0), jb.ShapeError, "only along axis 0"),
        (lambda x: jb.split(x, 4, 1), jb.ShapeError, "size 6 into 4"),
        (lambda x: jb.split(x, 0, 1), jb.ShapeError, "into 0"),
        (lambda x: jb.split(x, [1.5], 1), TypeError, "integer"),
        (lambda x: jb.shuffle_parts([x, x], 5, axis=1), jb.ShapeError, "size 12"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(counting(2, 6))
