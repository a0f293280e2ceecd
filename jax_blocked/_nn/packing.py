"""A packed kernel is an array in the layout that its microkernel reads, made by our reorder."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.reorder import Reorder
from jax_blocked._nn.convolutions import Conv, InputGradient
from jax_blocked._nn.integer_conv import IntegerConv
from jax_blocked._nn.stages import Stage
from jax_blocked._xla.custom_call import descriptor
from jax_blocked._xla.extension import _native

Product = Conv | InputGradient | IntegerConv
_LINE, _HUGE_PAGE = 64, 2 << 20


def packing(op: Product, dtype: Any) -> Product:
    """The same convolution of a packed kernel, if it gains by one."""
    if isinstance(op, IntegerConv):
        return dataclasses.replace(op, packed=op.kind is not None)
    if (record := Stage(op.unpacked if isinstance(op, Conv) else op).record) is None:
        return op
    block, paired = (
        _native.packed_block(record),
        dtype == jnp.bfloat16 and _native.pairs_inputs(record),
    )
    if isinstance(op, InputGradient):
        return dataclasses.replace(op, packed=block) if paired and op.of.groups == 1 else op
    paired &= op.stored is None or op.stored == dtype
    stored = op.stored if block and not paired else None
    return dataclasses.replace(op, packed=block, paired=paired, stored=stored)


def pack(kernel: Any, op: Product) -> Any:
    """Of a NumPy array, which takes no compilation, or of an operand in a lowering for the CPU."""
    move = Reorder(Form(ROW_MAJOR, op.kernel.shape), op.kernel)
    if not op.packed:
        return kernel.copy()
    kernel = op.arranged(kernel) if isinstance(op, IntegerConv) else kernel
    if not isinstance(kernel, np.ndarray):
        return move.native([kernel], [])[0]
    packed = _room(op.kernel.stored_shape, kernel.dtype)
    source, target = (np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (kernel, packed))
    _native.reorder(
        source, target, kernel.itemsize, descriptor(move.source), descriptor(move.target)
    )
    return packed


def _room(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Aligned, so that JAX borrows it. NumPy asks for huge pages, which are read twice as fast."""
    size = math.prod(shape) * dtype.itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else _LINE
    room = np.empty(size + alignment, np.uint8)
    return room[-room.ctypes.data % alignment :][:size].view(dtype).reshape(shape)
