"""Rules for what leads to and from 8-bit images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._moves.scaling import Dequantize, Quantize
from jax_blocked._nn.image import BYTE_DTYPES, LANES, image_form
from jax_blocked._nn.post_ops import BIAS, ROUND, Arithmetic, By, PostOp, PostOps
from jax_blocked._rewrite.graph.facts import is_known
from jax_blocked._rewrite.graph.graph import Node, Stored
from jax_blocked._rewrite.rules.elementwise import aligned, scalar_operand, vector_operand
from jax_blocked._rewrite.rules.table import rule
from jax_blocked._rewrite.values.nodes import call, has_kernels, known_array, unwidened
from jax_blocked._rewrite.values.value import Operand, Value, dense, image_of
from jax_blocked._xla.sharding import partitions

# Between these, neither a quotient nor a product of two scales and a sum leaves the normal floats.
_LEAST_SCALE, _MOST_SCALE = 2.0**-40, 2.0**40
_LEAST_PIXELS, _LEAST_ALL_PIXELS = 32, 1024  # Of one example and of all, to pay for a call.


@rule("quantize")
def _quantize(node: Node, operand: Operand, *others: Operand) -> Value | None:
    if (x := image_of(operand)) is None:
        return _quantize_dense(node, operand, *others)
    ops, operands, rest = list[PostOp](), [], iter(others)
    for step in node.params["steps"]:
        if not isinstance(step, str):
            ops.append(step)
        elif found := _small_operand(next(rest), x):
            ops.append(Arithmetic(step, found[0]))
            operands.append(found[1])
        else:
            return None
    return _rounded(x, node.dtype, ops, operands, is_small=node.params["is_small"])


def _quantize_dense(node: Node, operand: Operand, *others: Operand) -> Value | None:
    """XLA's loop is slow. With only scalars as operands, any 16 elements can stand for a pixel."""
    shape = node.shape
    is_ours = all(
        user and user.name in ("conv_general_dilated", "dot_general") for user in node.users
    )
    if not is_ours or not all(isinstance(n, int) for n in shape) or any(partitions(node.aval)):
        return None
    pixels, rest = divmod(math.prod(shape[1:]), LANES)
    if rest or pixels < _LEAST_PIXELS or pixels * shape[0] < _LEAST_ALL_PIXELS:
        return None
    if any(math.prod(x.shape) != 1 for x in node.inputs[1:]):
        return None
    image = _reshaped(dense(operand), image_form((pixels,), LANES, shape[:1]))
    scalars = (call(jnp.squeeze, [dense(x)], ()) for x in others)
    flat = has_kernels(image) and _quantize(node, Value.whole(image), *scalars)
    return Value.whole(_reshaped(flat.source, Form(ROW_MAJOR, shape))) if flat else None


def _reshaped(x: Node, form: Form) -> Node:
    """Under a sharded `vmap`, JAX cannot merge and split axes in one step."""
    return call(lambda data: lax.collapse(data, 1).reshape(form.stored_shape), [x], form)


def _small_operand(operand: Operand, x: Value) -> tuple[By, Node] | None:
    """Rounding is quickest with what is the same for all pixels."""
    value, form = aligned(operand, x), x.source.form
    is_one = math.prod(value.shape) == 1
    return (None if is_one else vector_operand(value, form)) or scalar_operand(value, form)


def _rounded(
    x: Value, dtype: Any, ops: Sequence[PostOp], operands: Sequence[Node], *, is_small: bool = False
) -> Value:
    aval, params = Stored(x.source.form, dtype), {"post_ops": PostOps(ops), "is_small": is_small}
    return Value(Node("rounded", [unwidened(x.source), *operands], aval, params), x.view)


def _known_tables(tables: Sequence[Node]) -> list[np.ndarray] | None:
    """A scale that is neither tiny nor huge, and a zero point."""
    if not all(is_known(table) and table.dtype == jnp.float32 for table in tables):
        return None
    scale, zero_point = (np.asarray(table.params["value"], np.float32) for table in tables)
    is_usual = np.all((abs(scale) > _LEAST_SCALE) & (abs(scale) < _MOST_SCALE))
    return [scale, zero_point] if is_usual else None


def quantized_by_move(move: Any, operand: Value, tables: Sequence[Node]) -> Value | None:
    """Our own `quantize`, as post-ops."""
    is_plain = isinstance(move, Quantize) and move.target_dtype in BYTE_DTYPES
    if not (is_plain and (x := image_of(operand)) and (known := _known_tables(tables))):
        return None
    if x.source.name not in ("stages", "post_op"):
        return None
    scale, zero_point = (_small_operand(known_array(table), x) for table in known)
    if scale is None or zero_point is None:
        return None
    ops = Arithmetic("divide", scale[0]), ROUND, Arithmetic(BIAS.name, zero_point[0])
    return _rounded(x, move.target_dtype, ops, [scale[1], zero_point[1]])


class Dequantized(NamedTuple):
    integers: Value
    scale: np.ndarray  # Along one axis, or with one element.
    zero_point: np.ndarray


def dequantized(operand: Operand, axis: int | None = None) -> Dequantized | None:
    """What our own `dequantize` has made it from, if the scale varies only along `axis`."""
    x = operand.simplified if isinstance(operand, Value) else None
    move = x.source.params["move"] if x and x.source.name == "move" else None
    if x is None or not isinstance(move, Dequantize) or move.source_dtype not in BYTE_DTYPES:
        return None
    integers, *tables = x.source.inputs
    if (known := _known_tables(tables)) is None or x.source.dtype != jnp.float32:
        return None
    (scale, zero_points), limits = known, jnp.iinfo(integers.dtype)
    along = None if axis is None else x.view.source_axis(axis, integers.shape)
    zero_point = zero_points.flat[0]
    is_whole = zero_point == np.round(zero_point) and limits.min <= zero_point <= limits.max
    if scale.size != (1 if along is None else scale.shape[along]):
        return None
    if not is_whole or np.any(zero_points != zero_point):
        return None
    return Dequantized(
        Value(integers, x.view), scale.ravel(), np.asarray(zero_point).astype(integers.dtype)
    )
