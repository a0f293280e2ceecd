"""A packed kernel is an array in the layout that its microkernel reads, made by our reorder."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._moves.reorder import Reorder
from jax_blocked._nn.convolutions import Conv, InputGradient
from jax_blocked._nn.integer_conv import IntegerConv
from jax_blocked._nn.stages import Stage
from jax_blocked._xla.custom_call import descriptor
from jax_blocked._xla.extension import _native

Product = Conv | InputGradient | IntegerConv


def packing(op: Product, dtype: Any) -> Product:
    """The same convolution of a packed kernel, if it gains by one."""
    if isinstance(op, IntegerConv):
        return dataclasses.replace(op, packed=op.kind is not None)
    if (record := Stage(op).record) is None:
        return op
    paired = dtype == jnp.bfloat16 and _native.pairs_inputs(record)
    if isinstance(op, InputGradient):
        gains = paired and op.of.groups == 1
        return dataclasses.replace(op, packed=_native.packed_block(record)) if gains else op
    return dataclasses.replace(op, packed=_native.packed_block(record), paired=paired)


def pack(kernel: Any, op: Product) -> Any:
    """Of a NumPy array, which takes no compilation, or of an operand in a lowering for the CPU."""
    move = Reorder(Form(ROW_MAJOR, op.kernel.shape), op.kernel)
    if not op.packed:
        return kernel.copy()
    kernel = op.arranged(kernel) if isinstance(op, IntegerConv) else kernel
    if not isinstance(kernel, np.ndarray):
        return move.native([kernel], [])[0]
    packed = np.empty(op.kernel.stored_shape, kernel.dtype)
    source, target = (np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in (kernel, packed))
    _native.reorder(
        source, target, kernel.itemsize, descriptor(move.source), descriptor(move.target)
    )
    return packed
