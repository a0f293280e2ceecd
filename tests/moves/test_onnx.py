"""Byte comparisons with ONNX Runtime."""

import jax.numpy as jnp
import numpy as np
import onnx_oracle
import oracle
import pytest
from oracle import counting
from support import dirty, results

import jax_blocked as jb

pytestmark = pytest.mark.any_jax

SCALES = np.float32([0.1, 0.5, 3, 0.007, 1])
WITHOUT_KERNELS = ["int16", "uint16", "int4", "uint4", "float8_e4m3fn", "float8_e5m2"]


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("float32", "int8"),
        ("float32", "uint8"),
        ("float16", "int8"),
        *(pytest.param("float32", name, marks=pytest.mark.slow) for name in WITHOUT_KERNELS),
    ],
)
def test_quantize_and_dequantize(source, dtype):
    dtype, scales = jnp.dtype(dtype), SCALES.astype(source)
    # ONNX Runtime ignores the zero point of a floating type.
    zero_points = (np.arange(5) * jnp.issubdtype(dtype, jnp.integer)).astype(dtype)
    with np.errstate(over="ignore"):
        x = oracle.hard_to_round(SCALES).astype(source)
    # ONNX Runtime turns NaN into the lowest integer. Here it gives the zero point, as 0 does.
    x_without_nan = np.where(np.isnan(x), 0, x)
    if jnp.issubdtype(dtype, jnp.floating):  # XLA flushes -1e-40 to 0, of either sign.
        x = x_without_nan = np.where(np.abs(x_without_nan) < 1e-30, -0.0, x_without_nan)

    for axis, vectors in (1, (scales, zero_points)), (None, (scales[0], zero_points[3])):
        quantized = onnx_oracle.run("QuantizeLinear", [x_without_nan, *vectors], dtype)
        steps = np.asarray(jb.from_buffer(quantized, x.shape, "abc", dtype))
        dequantized = onnx_oracle.run("DequantizeLinear", [steps, *vectors], source)

        def moves(xb, steps, axis=axis, vectors=vectors):
            return (
                jb.quantize(xb, *vectors, dtype=dtype, axis=axis, layout="abc"),
                jb.dequantize(steps, *vectors, dtype=source, axis=axis, layout="abc"),
            )

        for found in results(moves, dirty(x, "aBc4b"), steps):
            assert found[0].tobytes() == quantized
            assert found[1].tobytes() == dequantized


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int4", "uint4"])
@pytest.mark.parametrize(
    ("axis", "block_size", "layouts"),
    [
        (1, 32, ("abc", "aBc16b")),
        (1, 8, ("aBc16b", "acb")),  # Two blocks in one of the layout's.
        (1, 24, ("aBc8b", "abc")),  # The last is short.
        (1, 16, ("acb", "acb")),  # Runs that are shorter than a vector.
        (1, 27, ("acb", "abc")),
        (-1, 2, ("abC4c", "abc")),
        (0, 100, ("abc", "abc")),
    ],
)
def test_blocks(dtype, axis, block_size, layouts):
    dtype, random = jnp.dtype(dtype), np.random.default_rng(0)
    x = random.integers(-40, 40, (3, 64, 6)).astype(np.float32) / 4
    shape = list(x.shape)
    shape[axis] = -(-shape[axis] // block_size)
    vectors = random.choice(SCALES, shape), random.integers(0, 7, shape).astype(dtype)
    options = {"axis": axis, "block_size": block_size}
    quantized = onnx_oracle.run("QuantizeLinear", [x, *vectors], dtype, **options)
    steps = np.asarray(jb.from_buffer(quantized, x.shape, "abc", dtype))
    dequantized = onnx_oracle.run("DequantizeLinear", [steps, *vectors], np.float32, **options)

    def moves(xb, *vectors):
        stored = jb.quantize(xb, *vectors, dtype=dtype, layout=layouts[1], **options)
        return stored, jb.dequantize(stored, *vectors, layout=layouts[0], **options)

    for stored, back in results(moves, dirty(x, layouts[0]), *vectors):
        assert [stored.layout, back.layout] == [jb.Layout(layouts[1]), jb.Layout(layouts[0])]
        assert jb.to_blocked(stored, "abc").tobytes() == quantized
        assert np.asarray(back).tobytes() == dequantized


def test_subnormal_values_and_scales(isa, on_cpu):
    x, scale = np.float32([1e-38, -1e-38, 4e-39, 7e-39]), np.float32(2e-39)
    expected = onnx_oracle.run("QuantizeLinear", [x, scale, np.int8(0)], np.dtype("int8"))
    assert jb.quantize(x, scale, dtype="int8", layout="A4a").tobytes() == expected != bytes(4)


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_float8_keeps_nan(dtype):
    dtype, x = jnp.dtype(dtype), np.float32([np.nan, -np.nan, 1, 0, 1e9])
    raw = onnx_oracle.run("QuantizeLinear", [x, np.float32(2), np.zeros((), dtype)], dtype)
    expected = np.frombuffer(raw, dtype).astype(np.float32)
    assert np.isnan(expected[:2]).all()
    np.testing.assert_array_equal(jb.quantize(x, 2, dtype=dtype).astype(np.float32), expected)


def test_vectors_of_one_entry_are_scalars():
    x, vectors = counting(2, 5), (np.float32([0.5]), np.int8([3]))
    steps = jb.quantize(x, *vectors, dtype="int8", axis=1, layout="ab")
    assert steps.tobytes() == onnx_oracle.run("QuantizeLinear", [x, *vectors], np.int8, axis=1)
    expected = onnx_oracle.run("DequantizeLinear", [steps.data, *vectors], np.float32, axis=1)
    assert jb.dequantize(steps, *vectors, axis=1).tobytes() == expected


def test_pixel_shuffle():
    x = counting(2, 36, 6, 9)
    expected = [
        onnx_oracle.run("DepthToSpace", [x], x.dtype, blocksize=2, mode="DCR"),
        onnx_oracle.run("DepthToSpace", [x], x.dtype, blocksize=3, mode="CRD"),
        onnx_oracle.run("SpaceToDepth", [x], x.dtype, blocksize=3),
    ]

    def moves(xb):
        return (
            jb.depth_to_space(xb, 2, axis=1, mode="DCR").to_dense(),
            jb.depth_to_space(xb, 3, axis=1, mode="CRD").to_dense(),
            jb.space_to_depth(xb, 3, axis=1, mode="DCR").to_dense(),
        )

    for found in results(moves, dirty(x, "aBcd16b")):
        assert [np.asarray(y).tobytes() for y in found] == expected
