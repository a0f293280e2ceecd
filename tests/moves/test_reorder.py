import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import assert_same_bits, counting, random_bits
from support import assert_holds, assert_stores, custom_calls, dirty, optimized_jit

import jax_blocked as jb

WHOLE_BYTE_DTYPES = [
    *("bool", "int8", "uint16", "int32", "uint64", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
]


def test_channel_tail(lowering):
    data = jb.to_blocked(counting(1, 7, 1, 5), "nChw8c").data
    assert data.size == 40
    assert data.ravel()[:8].tolist() == [1, 6, 11, 16, 21, 26, 31, 0]


def test_axis_smaller_than_its_block(lowering):
    xb = jb.to_blocked(counting(1, 3, 4, 4), "nChw16c")
    assert xb.data.shape == (1, 1, 4, 4, 16)
    assert_stores(xb, counting(1, 3, 4, 4), "aBcd16b")


def test_main_job(isa):
    x = random_bits((32, 116, 28, 28), np.float32)

    @jax.jit
    def job(x):
        xb = jb.to_blocked(x, "nChw16c")
        return xb, jb.reshape(jb.shuffle(xb, 2, axis=1), (0, -1))

    xb, flat = job(x)
    padded = np.pad(x, [(0, 0), (0, 12), (0, 0), (0, 0)])
    assert_same_bits(xb.data, padded.reshape(32, 8, 16, 28, 28).transpose(0, 1, 3, 4, 2))
    assert_same_bits(flat.to_dense(), oracle.shuffle(x, 2, 1).reshape(32, 90944))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_planes_that_are_whole_pages_apart(isa, dtype):
    for shape, source, target in [
        ((2, 32, 64, 64), "aBcd16b", "abcd"),
        ((1, 27, 64, 64), "aBcd16b", "abcd"),
        ((1, 13, 64, 128), "acdb", "abcd"),
        ((2, 200, 16, 32), "acdb", "aBcd8b"),
    ]:
        x = random_bits(shape, dtype)
        assert_stores(jb.to_blocked(dirty(x, source), target), x, target)


@pytest.mark.parametrize("dtype", WHOLE_BYTE_DTYPES)
def test_every_dtype_moves_bit_for_bit(lowering, dtype):
    x = random_bits((2, 22, 6, 7), jnp.dtype(dtype))

    @optimized_jit
    def moves(x):
        xb = jb.to_blocked(x, "nChw8c")
        shuffled = jb.shuffle(xb, 2, axis=1)
        return (
            jb.reshape(shuffled, (-1, 11)),
            jb.view(xb, (0, 0, -1)),
            jb.transpose(x, (1, 0, 3, 2)),
        )

    with jax.enable_x64():
        flat, viewed, transposed = moves(x)
        assert_holds(flat, oracle.shuffle(x, 2, 1).reshape(-1, 11))
        assert_holds(viewed, x.reshape(2, 22, 42))
        assert_same_bits(transposed, x.transpose(1, 0, 3, 2))
        assert_holds(jb.view(viewed, x.shape), x)
        assert not np.asarray(viewed.data)[:, -1, :, 6:].copy().view(np.uint8).any()


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "float4_e2m1fn"])
def test_packed_dtypes(dtype):
    x = (counting(2, 6, 3, 5) % 2).astype(jnp.dtype(dtype))
    shuffled = jb.shuffle(jb.to_blocked(x, "nChw4c"), 2, axis=1)
    assert_stores(shuffled, oracle.shuffle(x, 2, 1))
    assert_same_bits(jb.reshape(shuffled, -1), oracle.shuffle(x, 2, 1).ravel())


def test_random_keys():
    keys = jax.random.split(jax.random.key(0), (2, 6, 3))
    moved = jb.shuffle(jb.to_blocked(keys, "aBc4b"), 2, axis=1).to_dense()
    expected = oracle.shuffle(np.asarray(jax.random.key_data(keys)), 2, 1)
    assert_same_bits(jax.random.key_data(moved), expected)


@pytest.mark.parametrize("shape", [(0, 9, 4, 4), (2, 0, 4, 4), (2, 9, 0, 4)])
def test_empty_arrays(lowering, shape):
    x = np.zeros(shape, np.float32)
    xb = jb.shuffle(jb.to_blocked(x, "nChw8c"), 3, axis=1)
    assert_stores(xb, x, "aBcd8b")
    assert jb.reshape(xb, (0, -1)).to_dense().shape == (shape[0], np.prod(shape[1:]))
    assert jb.reshape(xb, (-1, 5)).shape == (0, 5)


def test_rank_0(lowering):
    scalar = jb.to_blocked(np.float32(3), "a")
    assert scalar.shape == () and scalar.to_dense() == 3
    padded = jb.reshape(scalar, (1, -1), layout="aB4b")
    assert padded.data.tolist() == [[[3, 0, 0, 0]]]
    assert jb.reshape(padded, ()).to_dense() == 3


def test_reorder_cleans_padding_and_astype_too(lowering):
    x = counting(2, 5, 3)
    assert_stores(jb.to_blocked(dirty(x, "aBc4b"), "aBc4b"), x)
    assert_stores(dirty(x, "aBc4b").astype("int16"), x.astype(np.int16))


def test_one_pass_between_layouts():
    xb = dirty(counting(2, 20, 3, 3), "aBcd8b")
    assert custom_calls(lambda xb: jb.to_blocked(xb, "nChw12c"), xb) == ["reorder"]
    assert_stores(jb.to_blocked(xb, "nChw12c"), counting(2, 20, 3, 3))


def test_no_scratch(on_cpu):
    xb = jb.to_blocked(counting(4, 116, 14, 14), "nChw8c")
    for move in (lambda xb: jb.to_blocked(xb, "nChw12c"), lambda xb: jb.shuffle(xb, 2, axis=1)):
        assert jax.jit(move).lower(xb).compile().memory_analysis().temp_size_in_bytes == 0


def test_from_buffer():
    x = counting(2, 5, 3)
    stored = oracle.store(x, "aBc4b")
    raw = stored.tobytes()
    for buffer in (stored, stored.ravel(), jnp.asarray(stored), stored.tolist()):
        assert_stores(jb.from_buffer(buffer, [2, np.int64(5), 3], "aBc4b"), x)
    for buffer in (raw, bytearray(raw), memoryview(raw)):
        assert_stores(jb.from_buffer(buffer, x.shape, "aBc4b", "float32"), x)


@pytest.mark.parametrize(
    ("buffer", "dtype", "error", "message"),
    [
        (np.zeros(30, np.float32), None, jb.ShapeError, r"\(48,\).*\(30,\)"),
        (np.zeros((2, 2, 4, 3), np.float32), None, jb.ShapeError, r"\(2, 2, 3, 4\)"),
        (bytes(191), np.float32, jb.ShapeError, "192 bytes.*191"),
        (bytes(192), None, TypeError, "need a dtype"),
        (bytes(384), np.float64, TypeError, "x64"),
        (bytes(48), jnp.int4, jb.ShapeError, "24 bytes of int4; got 48"),
        (np.zeros(48, np.int32), np.float32, TypeError, "int32, not float32"),
        (np.zeros(48), np.float32, TypeError, "float64, not float32"),
        (np.zeros(48, np.int64), np.int64, TypeError, "x64"),
        (bytes(192), ">f4", TypeError, "byte order"),
        ("text", None, TypeError, "str"),
    ],
)
def test_from_buffer_errors(buffer, dtype, error, message):
    with pytest.raises(error, match=message):
        jb.from_buffer(buffer, (2, 5, 3), "aBc4b", dtype)


def test_transpose_changes_only_the_layout():
    x = counting(2, 5, 3, 4)
    xb = jb.to_blocked(x, "nChw4c")
    for axes in [(0, 2, 3, 1), (1, 0, -1, 2), np.array([3, 2, 1, 0])]:
        assert xb.transpose(axes).data is xb.data
        assert_stores(jb.transpose(xb, axes), x.transpose(axes))
    assert xb.transpose(0, 2, 3, 1).layout == jb.Layout("nChw4c", axes="nhwc")
    assert xb.transpose().shape == (4, 3, 5, 2)
    for axes in [(0, 1, 2), (0, 1, 1, 2), (0, 1, 2, 4)]:
        with pytest.raises(jb.ShapeError, match="transpose"):
            jb.transpose(xb, axes)


def test_refusals():
    with pytest.raises(jb.LayoutError, match=r"to_blocked: .*rank 3 or more, got rank 2"):
        jb.to_blocked(counting(4, 4), "nChw16c")
    with pytest.raises(TypeError, match=r"to_dense: .*NoneType"):
        jb.to_dense(None)
    huge = jax.ShapeDtypeStruct((2**40, 1), np.float32)
    with pytest.raises(jb.ShapeError, match="limit"):
        jax.eval_shape(lambda x: jb.to_blocked(x, jb.Layout.aligned(2**24)), huge)
