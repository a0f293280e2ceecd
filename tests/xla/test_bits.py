"""The dtypes on which XLA's own padding and concatenation abort."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
from support import assert_stores

import jax_blocked as jb


@pytest.mark.parametrize("dtype", ["int2", "uint2", "int4", "uint4", "float4_e2m1fn"])
def test_types_under_a_byte(dtype):
    x = (oracle.counting(3, 50) % 2).astype(getattr(ml_dtypes, dtype))
    joined = jb.concatenate([jb.to_blocked(x, "aB4b"), x[:, :45]], 1)
    assert_stores(joined, np.concatenate([x, x[:, :45]], 1), "aB4b")
    oracle.assert_same_bits(jb.concatenate([x, x], 1), np.concatenate([x, x], 1))


@pytest.mark.parametrize("dtype", [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: jb.to_blocked(x, "aB3b"),
        lambda x: jb.reshape(x, (4, 6), layout="aB4b"),
        lambda x: jb.to_blocked(x.astype(np.float32), "aB3b").astype(x.dtype),
        lambda x: jb.from_buffer(x, (20,), "A8a").to_dense(),
        lambda x: jb.with_sizes(x, {1: 2}).to_dense(),
        lambda x: jb.with_sizes(x, {1: 2}).reshape(-1),
        lambda x: jb.nn.avg_pool(x.reshape(2, 3, 4), 2),
        lambda x: jb.split(jb.to_blocked(x, "aB4b"), [1], 1),
    ],
)
def test_padded_float6_is_refused(dtype, call):
    with pytest.raises(TypeError, match=f"cannot pad {jnp.dtype(dtype)}.*astype"):
        jax.jit(call).lower(jax.ShapeDtypeStruct((3, 8), dtype))
