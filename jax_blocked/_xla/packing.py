"""Elements as bytes. NumPy gives a type under a byte a whole one; oneDNN and ONNX pack them."""

from typing import Any

import jax
import numpy as np

from jax_blocked._layout.shapes import Dim, ceil_div
from jax_blocked._xla.bits import is_under_a_byte


def packed_size(count: Dim, dtype: Any) -> Dim:
    """How many bytes `count` elements take."""
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or not is_under_a_byte(dtype):
        return count * dtype.itemsize
    return ceil_div(count * jax.dtypes.itemsize_bits(dtype), 8)


def to_packed(x: np.ndarray) -> bytes:
    if not is_under_a_byte(x.dtype):
        return x.tobytes()
    width = jax.dtypes.itemsize_bits(x.dtype)
    bits = np.unpackbits(x.reshape(-1, 1).view(np.uint8), -1, width, bitorder="little")
    return np.packbits(bits, bitorder="little").tobytes()


def from_packed(raw: bytes, count: int, dtype: np.dtype) -> np.ndarray:
    if not is_under_a_byte(dtype):
        return np.frombuffer(raw, dtype)
    width = jax.dtypes.itemsize_bits(dtype)
    bits = np.unpackbits(np.frombuffer(raw, np.uint8), count=count * width, bitorder="little")
    return np.packbits(bits.reshape(count, width), -1, bitorder="little").view(dtype).ravel()
