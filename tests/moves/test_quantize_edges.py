"""Wide integers, traced zero points, and subnormals on several devices."""

import re
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from oracle import assert_same_bits, counting
from support import CHECKIFY_SEES_SIZES, assert_stores, custom_calls

import jax_blocked as jb

X = counting(2, 6) - 6


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("dtype", "zero_point"),
    [("uint32", 2**31), ("int32", 7 - 2**31), ("uint64", 2**63 + 1), ("int64", 2**53 + 1)],
)
def test_round_trips_through_wide_integers(traced, dtype, zero_point):
    def round_trip(zero_point):
        steps = jb.quantize(X, 1, zero_point, dtype=dtype, layout="aB4b")
        return jb.dequantize(steps, 1, zero_point)

    with jax.enable_x64("64" in dtype):
        if traced:
            found = jax.jit(round_trip)(np.array(zero_point, dtype))
        else:
            found = jax.jit(lambda: round_trip(zero_point))()
        assert_stores(found, X)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
@pytest.mark.parametrize(
    "zero_points",
    [
        np.int32([-(2**31), -1, 2**31 - 1]),
        np.uint32([0, 2**31, 2**32 - 1]),
        np.float32([-0.5, 2**31, 2**32]),
        np.int8([-128, 0, 5]),
    ],
    ids=lambda zero_points: zero_points.dtype.name,
)
def test_wide_integers_less_any_zero_point(dtype, zero_points):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, 1, 2**31 - 2, limits.max - 1, limits.max], dtype)[:, None].repeat(
        3, 1
    )
    exact = x.astype(object) - np.array([Fraction(z) for z in zero_points.tolist()])

    def both(traced):
        return [jb.dequantize(x, 2, z, axis=1) for z in (traced, zero_points)]

    for found in jax.jit(both)(zero_points):
        np.testing.assert_allclose(found, 2 * exact.astype(float), 2**-22)


def test_gradients_of_wide_integers():
    def total(scale, zero_point):
        return jb.dequantize(np.uint32([2**31 + 1, 2**31 + 2]), scale, zero_point).sum()

    assert jax.jit(jax.grad(total, (0, 1)))(5.0, 2.0**31) == (3, -10)


@pytest.mark.parametrize(
    ("dtype", "good", "bad", "shown"),
    [
        ("int8", np.int32(127), 200, "200"),
        ("uint8", np.int8(0), -1, "-1"),
        ("int4", np.int32([-8, 7]), [0, 8], "8"),
        ("uint32", np.int32(5), -5, "-5"),
        ("int32", np.uint32(2**31 - 1), 2**31, "2147483647 or more"),
    ],
)
def test_traced_zero_points_are_checked(on_cpu, dtype, good, bad, shown):
    def quantized(zero_point):
        return jb.quantize(X * 0, 1, zero_point, dtype=dtype, axis=0)

    mapped = jax.vmap(quantized)
    for fun in (jax.jit(quantized), lambda zero_point: mapped(zero_point[None])[0]):
        assert fun(good)[:, 0].tolist() == np.broadcast_to(good, 2).tolist()
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"zero point {shown} is no value"):
            fun(np.array(bad, good.dtype)).block_until_ready()


def test_a_zero_point_of_the_type_needs_no_check():
    assert custom_calls(lambda z: jb.quantize(X, 1, z, dtype="int8"), np.int8(3)) == ["convert"]


def test_a_program_that_cannot_fail_clamps_the_zero_point_and_tells_checkify():
    with jb.portable():
        error, found = checkify.checkify(jax.jit(lambda z: jb.quantize(X, 1, z, dtype="uint8")))(-1)
    assert ("zero point -1 is no value" in str(error.get())) == CHECKIFY_SEES_SIZES
    assert_same_bits(found, oracle.quantize(X, 1, 0, np.uint8))


def test_nan_in_a_float_type_without_it():
    found = jb.quantize(np.float32([np.nan, 1]), 1, 2, dtype=jnp.float4_e2m1fn)
    assert found.astype(np.float32).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("shape", "spec", "axis", "kind"),
    [
        ((8, 6, 64), ("x",), None, AxisType.Auto),
        ((8, 6, 64), ("x",), 0, AxisType.Explicit),
        ((8, 6, 64), ("x",), 1, AxisType.Auto),
        ((1024, 3), ("x",), 1, AxisType.Explicit),
        ((4, 1024), (None, "x"), None, AxisType.Auto),
        ((12,), ("x",), 0, AxisType.Auto),
    ],
)
def test_subnormals_on_several_devices(shape, spec, axis, kind):
    steps = (counting(*shape) % 101).astype(np.int8)
    factors = np.float32(1) if axis is None else counting(shape[axis]) % 3 + 1
    spread = factors if axis is None else factors.reshape(-1, *[1] * (len(shape) - 1 - axis))
    tiny = np.float32(2**-140)
    x = steps * (spread * tiny)

    def moves(x, steps, scale, factors):
        return (
            jb.quantize(x, scale, dtype="int8", axis=axis),
            jb.dequantize(steps, scale, axis=axis),
            jb.dequantize(steps * 0, factors, -tiny, axis=axis),
            jb.dequantize(x, factors, axis=axis),
            jb.to_dense(x, dtype=jnp.bfloat16),
        )

    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    arrays = jax.device_put((x, steps), NamedSharding(mesh, jax.P(*spec)))
    compiled = jax.jit(moves).lower(*arrays, factors * tiny, factors).compile()
    assert not re.search("all-(gather|reduce|to-all)", compiled.as_text())
    expected = steps, x, np.broadcast_to(spread * tiny, shape), x * spread, x.astype(jnp.bfloat16)
    for found, wanted in zip(compiled(*arrays, factors * tiny, factors), expected):
        assert_same_bits(found, wanted)
    ordinary = compiled(*arrays, factors, factors)
    assert_same_bits(ordinary[1], steps * spread)
