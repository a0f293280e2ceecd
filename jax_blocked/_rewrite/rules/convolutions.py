"""Rules for convolutions, and for the products that are convolutions of one tap."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._layout.indexing import Range
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._moves.slice import Slice
from jax_blocked._nn.convolutions import Conv, InputGradient, reads_dense
from jax_blocked._nn.image import BYTE_DTYPES, LANES, LAYOUTS, SMALL_INTEGERS
from jax_blocked._nn.integer_conv import IntegerConv, ZeroPoint
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._nn.post_ops import SCALE
from jax_blocked._nn.window import Window
from jax_blocked._rewrite.graph.facts import is_known, names_algorithm, reshards
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.rules.costs import FEW_ROWS, count, is_large, why_lax_wins
from jax_blocked._rewrite.rules.elementwise import with_post_op
from jax_blocked._rewrite.rules.layers import window_of
from jax_blocked._rewrite.rules.quantizing import dequantized
from jax_blocked._rewrite.rules.table import Stays, rule
from jax_blocked._rewrite.values.nodes import (
    call,
    converted,
    giving,
    is_move,
    known_array,
    staged,
)
from jax_blocked._rewrite.values.value import Operand, Value, dense
from jax_blocked._rewrite.values.view import View, merged
from jax_blocked._xla.blocking import block, unblock
from jax_blocked._xla.sharding import partitions

KERNEL_GRADIENT = "it is a kernel's gradient"


def convolved(
    op: Conv,
    x: Node,
    weights: Operand,
    axes: Sequence[int],
    zero_point: Node | None = None,
    **options: Any,
) -> Node:
    """`axes` are the weights' taps, inputs and outputs. Integers give their sums in int32."""
    given, is_integer = dense(weights, "a kernel is dense"), x.dtype in BYTE_DTYPES
    if op.is_dense_layer and not is_integer and op.outputs >= LANES // 2:  # Fewer are not packed.
        rows = count(op.window.size) * count(options["batch"])
        op = dataclasses.replace(op, stored=_stored_type(given, x, rows))
        if not op.stored and (turned := _outputs_first(op, x, weights, axes, **options)):
            return turned
    dtype = given.dtype if is_integer else op.stored or x.dtype

    def arranged(kernel: Any) -> jax.Array:
        return lax.transpose(kernel, axes).astype(dtype).reshape(op.kernel.shape)

    kernel = call(arranged, [given], op.kernel, dtype).but(
        name="kernel", params={"axes": tuple(axes)}
    )
    if not is_integer:
        return staged(op, x, kernel, **options)
    which, rest = ZeroPoint.NONE, []
    if zero_point:
        shape = () if math.prod(zero_point.shape) == 1 else tuple(options["batch"])
        which = ZeroPoint.BY_EXAMPLE if shape else ZeroPoint.SHARED
        rest = [call(lambda data: data.reshape(shape), [zero_point], shape)]
    is_small = x.name == "rounded" and x.params["is_small"] and not zero_point
    sums = IntegerConv(op, np.dtype(x.dtype), np.dtype(dtype), which, small_inputs=is_small)
    return staged(sums, x, kernel, *rest, dtype=np.dtype("int32"), **options)


def _outputs_first(
    op: Conv, x: Node, weights: Operand, axes: Sequence[int], **options: Any
) -> Node | None:
    """Such weights are read in place, as those of the adjoint. Constants are packed instead."""
    value = Value.of(weights).transposed(axes)
    swapped = value.view.reshaped((op.inputs, op.outputs))
    source = value.source
    if not swapped or not source.form.is_row_major or is_known(source) or is_move(source):
        return None
    if merged(swapped.transposed([1, 0]).digits) != View.identity(source.shape).digits:
        return None
    adjoint = dataclasses.replace(op, inputs=op.outputs, outputs=op.inputs)
    kernel = call(
        lambda data: data.astype(x.dtype).reshape(adjoint.kernel.shape),
        [source],
        adjoint.kernel,
        x.dtype,
    )
    return staged(InputGradient(adjoint), x, kernel, **options)


def _stored_type(weights: Node, x: Node, rows: int) -> np.dtype | None:
    """Narrow weights stay so, unless many rows would lose the products of bf16 by that."""
    if rows > FEW_ROWS and (x.dtype != jnp.float32 or weights.dtype in KERNEL_DTYPES):
        return None
    dtype = {"int4": "int8", "uint4": "uint8"}.get(weights.dtype.name, weights.dtype)
    is_narrow = jnp.dtype(dtype).itemsize < 4 and (is_known(weights) or dtype not in KERNEL_DTYPES)
    return jnp.dtype(dtype) if is_narrow else None


def has_integers(node: Node) -> bool:
    """Whether it multiplies 8-bit integers, and int32 holds what it keeps of the sums."""
    is_narrow = jnp.issubdtype(node.dtype, jnp.integer) and node.dtype.itemsize <= 4
    return is_narrow and all(x.dtype in BYTE_DTYPES for x in node.inputs[:2])


def keeps_options(node: Node, x: Node) -> bool:
    """Whether a kernel that reads `x` gives what a product's precision and `out_sharding` ask."""
    return not names_algorithm(node) and not reshards(node, x)


def few_rows(node: Node, x: Node, weights: Operand, side: int, axes: Sequence[int]) -> Node | None:
    """A dense layer on the last axis of a dense array, with constant weights or of integers."""
    (*leading, inputs), given = x.shape, node.inputs[side]
    rows, outputs = math.prod(leading), math.prod(given.shape) // inputs
    is_small = isinstance(rows, int) and 0 < rows <= FEW_ROWS
    # XLA is slow at integers, whatever the weights.
    gains = given.dtype in SMALL_INTEGERS or (
        is_known(given) and (node.name != "dot_general" or is_large(inputs * outputs))
    )
    if not (is_small and gains and keeps_options(node, node.inputs[1 - side])):
        return None
    op = Conv(Window.pointwise((1,)), inputs, outputs, 1, False, node.params["precision"])
    op = dataclasses.replace(op, is_dense_layer=node.name == "dot_general")
    x = call(
        lambda data: block(data.reshape(rows, 1, inputs), op.source),
        [x],
        (rows, *op.operands[0].shape),
    )
    y, shape = convolved(op, x, weights, axes, batch=[rows]), (*leading, outputs)
    return converted(
        call(lambda data: unblock(data, op.result).reshape(shape), [y], shape), node.dtype
    )


def _unpadded(x: Value) -> tuple[Value, Any] | None:
    """A channels-last image without the zeros that were put around it, and their widths."""
    x = x.simplified
    move = x.source.params["move"] if x.source.name == "move" else None
    if not isinstance(move, Slice) or not x.order:
        return None
    inner = Value.whole(x.source.inputs[0]).transposed(x.order)
    ranges = [move.ranges[axis] for axis in x.order]
    if any(r != Range(size, target_start=r.target_start) for r, size in zip(ranges, inner.shape)):
        return None
    first, *widths, last = (
        (r.target_start, n - r.target_start - r.length) for r, n in zip(ranges, x.shape)
    )
    return (inner, np.array(widths, object)) if first == last == (0, 0) else None


def _why_no_kernel(node: Node) -> str | None:
    (x, kernel, *_), numbers = node.inputs, node.params["dimension_numbers"]
    # It sums over the first axis of two batches of images.
    if numbers.lhs_spec[1] == numbers.rhs_spec[1] == 0 != numbers.out_spec[0]:
        return KERNEL_GRADIENT
    if len(node.shape) - 2 not in LAYOUTS:
        return f"no kernel takes {len(node.shape) - 2} spatial axes"
    if node.params["batch_group_count"] != 1:
        return "no kernel takes batch_group_count"
    if x.dtype not in (*KERNEL_DTYPES, *BYTE_DTYPES):
        return f"no kernel takes {x.dtype}"
    if not (has_integers(node) if x.dtype in BYTE_DTYPES else node.dtype in (x.dtype, jnp.float32)):
        return f"no kernel sums {x.dtype} in {node.dtype}"
    if names_algorithm(node):
        return "its precision names an algorithm"
    if 0 in node.shape + x.shape + kernel.shape:
        return "it is empty"
    if not all(isinstance(size, int) for size in kernel.shape):
        return "its kernel's shape is symbolic"
    return None


@rule("conv_general_dilated")
def _conv(node: Node, operand: Operand, weights: Operand, zero_point: Operand | None = None) -> Any:
    if reason := _why_no_kernel(node):
        return Stays(reason)
    output = node.params["dimension_numbers"].rhs_spec[0]
    x, kernel = dequantized(operand), dequantized(weights, output)
    terms = math.prod(node.inputs[1].shape) // node.inputs[1].shape[output]
    if x and kernel and not kernel.zero_point and terms * 255**2 < 2**31:
        zero_point = known_array(x.zero_point) if x.zero_point else None
        sums = _conv_of(node, x.integers, kernel.integers, zero_point)
        if not isinstance(sums, Value):
            return sums
        y = Value(giving(sums.source, node.dtype), sums.view)
        for scale in x.scale, kernel.scale:
            y = with_post_op(y, SCALE, known_array(np.broadcast_to(scale, y.source.shape[-1:])))
        return y
    y = _conv_of(node, operand, weights, dense(zero_point) if zero_point else None)
    return Value(converted(y.source, node.dtype), y.view) if isinstance(y, Value) else y


def _conv_of(node: Node, operand: Operand, weights: Operand, zero_point: Node | None) -> Any:
    """With the type that its kernel gives."""
    params, padding = node.params, node.params["padding"]
    (n, c, *spatial), (o, i, *taps), axes = params["dimension_numbers"]
    given, groups = Value.of(operand), params["feature_group_count"]
    x, inner = given.left_to_lax.transposed([n, *spatial, c]), None
    adds = all(isinstance(n, int | np.integer) and n >= 0 for pair in padding for n in pair)
    is_integer = x.source.dtype in BYTE_DTYPES
    if adds and set(params["lhs_dilation"]) == {1} and not zero_point:
        inner = _unpadded(given.transposed([n, *spatial, c]))
    if inner:
        x, padding = inner[0], inner[1] + np.array(padding, object)
    (batch, *size, inputs), order = x.shape, [*taps, i, o]
    *shape, _, outputs = (node.inputs[1].shape[axis] for axis in order)
    steps = (params[name] for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
    if (window := window_of(size, shape, *steps, padding=padding)) is None:
        return Stays("its padding or its steps are symbolic or too large")
    back, is_blocked = np.argsort([axes[0], *axes[2:], axes[1]]).tolist(), x.simplified.is_blocked
    is_dense_layer = window == Window.pointwise(window.size) and groups == 1 and not is_blocked
    is_pixel = math.prod(size) == 1
    # XLA is slow at integers, but blocks of a large image would be mostly padding.
    if is_dense_layer and is_integer and outputs < LANES // 2 and not is_pixel:
        return Stays("as a dense layer it gains less than the reorders around it cost")
    if is_dense_layer and not is_integer:
        if is_pixel and (y := few_rows(node, converted(dense(x), node.dtype), weights, 1, order)):
            return call(lambda data: data.transpose(back), [y], node.shape)
        if is_pixel or window.rank == 1 or outputs < LANES:
            return Stays("as a dense layer it gains less than the reorders around it cost")
    is_dense = not is_blocked and reads_dense(window, inputs, groups)
    op = Conv(window, inputs, outputs, groups, is_dense, params["precision"])
    if reason := why_lax_wins(node, op, batch, is_blocked=is_blocked, is_integer=is_integer):
        return Stays(reason)
    if is_dense:
        image = x.stored(ROW_MAJOR, "a convolution reads channels last")
        image = call(lambda data: data[:, None], [image], (batch, 1, *size, inputs))
    else:
        image = x.stored(LAYOUTS[window.rank], "a convolution reads blocks of 16 channels")
    if (split := partitions(node.aval)[axes[0]]) != partitions(node.inputs[0].aval)[n]:
        sharding = node.aval.sharding.update(spec=jax.P(split))  # By `out_sharding`.
        image = call(lambda data: jax.sharding.reshard(data, sharding), [image], image.form)
    image, absorbed = (
        image if is_integer else converted(image, node.dtype),
        ("pad",) if inner else (),
    )
    y = convolved(op, image, weights, order, zero_point, batch=[batch], absorbed=absorbed)
    return Value.whole(y).transposed(back)
