"""tobytes, and from_buffer of what it gives."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from onnx import numpy_helper
from support import assert_stores

import jax_blocked as jb

pytestmark = pytest.mark.any_jax


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "float4_e2m1fn", "bfloat16", "bool"])
def test_bytes_are_those_of_onnx(dtype):
    x = (oracle.counting(3, 7) % 5 - 2).astype(np.int8).astype(jnp.dtype(dtype))
    xb = jb.to_blocked(x, "Ba3b")  # 27 elements, so the last byte is not full.
    raw = xb.tobytes()
    assert raw == numpy_helper.from_array(oracle.store(x, "Ba3b")).raw_data
    assert len(raw) == xb.nbytes
    assert_stores(jb.from_buffer(raw, x.shape, "Ba3b", dtype), x)


def test_no_bytes_while_tracing():
    with pytest.raises(TypeError, match="while tracing"):
        jax.jit(lambda x: jb.to_blocked(x, "A4a").tobytes())(np.ones(3))
