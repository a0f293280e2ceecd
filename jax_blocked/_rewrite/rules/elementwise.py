"""Rules for elementwise work, which becomes a post-op or runs as XLA's loop on the stored array."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._moves.padding import clear_padding
from jax_blocked._moves.reorder import to_dense
from jax_blocked._nn.image import NARROW_DTYPES
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._nn.norms import LayerNorm
from jax_blocked._nn.post_ops import (
    BIAS,
    CENTER,
    MOST_POST_OPS,
    RESCALE,
    SCALE,
    Activation,
    Arithmetic,
    By,
    PostOp,
    PostOps,
)
from jax_blocked._rewrite.graph.facts import ELEMENTWISE, constant
from jax_blocked._rewrite.graph.graph import Node, Stored
from jax_blocked._rewrite.rules.costs import ends_in_padding
from jax_blocked._rewrite.rules.table import rule
from jax_blocked._rewrite.values.nodes import (
    call,
    converted,
    giving,
    is_integer_conv,
    spatial_axes,
    unwidened,
)
from jax_blocked._rewrite.values.value import Operand, Value, blocked, image_of
from jax_blocked._xla.blocking import block
from jax_blocked._xla.sharding import partitions, vary_together
from jax_blocked._xla.symbols import has_run_time

# For each that gives no finite value at 0, one at which it does.
_SAFE_VALUES = dict.fromkeys(
    ("div", "rem", "log", "sqrt", "rsqrt", "pow", "atan2", "cbrt", "integer_pow"), 1
) | {"acosh": 2}
_POST_OPS = {"add": "add", "add_any": "add", "sub": "subtract", "mul": "multiply"}


@rule(*set(ELEMENTWISE) - {*_POST_OPS, "div", "logistic", "square", "convert_element_type"})
def _loop(node: Node, *operands: Operand, function: Any = None) -> Value | None:
    leader = next((x for x in map(blocked, operands) if x and x.shape == node.shape), None)
    if leader is None or node.params.get("sharding") is not None:
        return None
    follows_a_layer = unwidened(leader.source).name in ("stages", "post_op")
    if follows_a_layer and ends_in_padding(node, leader.source.form):
        return None
    form, numbers = leader.source.form, list(map(constant, node.inputs))
    values = [aligned(x, leader) for x, number in zip(operands, numbers) if number is None]
    inputs = [_image(x, form, node.name) if x.shape == form.shape else x.by_lax() for x in values]
    is_risky = form.has_padding and node.params.get("y", -1) < 0
    safe = _SAFE_VALUES.get(node.name) if is_risky else None

    def loop(like: jax.Array, *arrays: Any) -> jax.Array:
        rest, taken = zip(arrays, values), []
        for number in numbers:
            if number is None:
                data, x = next(rest)
                # This keeps the padding out of the gradients.
                data = clear_padding(
                    data if x.shape == form.shape else _stretched(data, form, like), form
                )
                if safe:  # `checkify` and `jax_debug_nans` look at the padding too.
                    data -= clear_padding(jnp.full_like(data, safe), form) - safe
            else:
                data = _spread(jnp.asarray(number), like)
                data = data if np.isfinite(number) else clear_padding(data, form)
            taken.append(data)
        return (function or node.function)(
            *(taken if node.name == "pvary" else vary_together(taken))
        )

    result = Node("loop", [leader.source, *inputs], Stored(form, node.dtype), function=loop)
    return Value(result, leader.view)


def _stretched(x: jax.Array, form: Form, like: jax.Array) -> jax.Array:
    """A dense array with axes of size 1, as one that is stored as `form`."""
    axes = [axis for axis in range(form.ndim) if np.shape(x)[axis] != form.shape[axis]]
    data = block(jnp.asarray(x), Form(form.collapsed(axes).layout, np.shape(x)))
    digits = zip(form.digit_axes, form.stored_shape)
    return _spread(data.reshape([1 if axis in axes else size for axis, size in digits]), like)


def _spread(x: jax.Array, like: jax.Array) -> jax.Array:
    aval = jax.typeof(like)
    sharding = aval.sharding if any(partitions(aval)) else None
    return lax.broadcast_in_dim(x, np.shape(like), range(x.ndim), out_sharding=sharding)


def aligned(operand: Operand, leader: Value) -> Value:
    """The operand in the shape of the leader's source, but for axes along which it repeats."""
    value = Value.of(operand).left_to_lax
    if value.shape != leader.shape:
        value = value.viewed(value.view.broadcast(leader.shape, range(len(value.shape))))
    if (value.view, value.source.shape) == (leader.view, leader.source.shape):
        return Value.whole(value.source)
    value = value.unviewed(leader.view, leader.source.shape)
    return value.viewed(value.view.fitted((1,) * len(value.shape)))


def _image(operand: Value, form: Form, name: str) -> Node:
    return operand.stored(form.layout, f"{name} needs its operands in one layout")


def vector_operand(operand: Value, form: Form) -> tuple[By, Node] | None:
    """A value for each channel, with a row for each example if it needs one."""
    spatial = spatial_axes(form)
    is_image = operand.is_blocked and operand.shape == form.shape
    if is_image or any(operand.shape[axis] != 1 for axis in spatial):
        return None
    kept = [*range(spatial.start * (math.prod(operand.shape[:-1]) != 1)), form.ndim - 1]
    return By.CHANNEL if len(kept) == 1 else By.EXAMPLE, _along(operand, form, kept)


def scalar_operand(operand: Value, form: Form) -> tuple[By, Node] | None:
    """One value, or one for each pixel."""
    if math.prod(operand.shape) == 1:
        return By.SCALAR, _along(operand, form, [])
    return (
        (By.PIXEL, _along(operand, form, range(form.ndim - 1))) if operand.shape[-1] == 1 else None
    )


def _along(operand: Value, form: Form, axes: Sequence[int]) -> Node:
    shape = tuple(form.shape[axis] for axis in axes)
    return operand.viewed(operand.view.transposed(axes).broadcast(shape, range(len(axes)))).by_lax()


def with_post_op(x: Value, op: PostOp, *operand: Node) -> Value:
    return Value(Node("post_op", [x.source, *operand], x.source.aval, {"op": op}), x.view)


def _post_ops_of(source: Node) -> tuple[PostOps, Node]:
    """The last that give it, and what they apply to."""
    found: list[PostOp] = []
    while source.name == "post_op" and len(found) < MOST_POST_OPS:
        found, source = [source.params["op"], *found], source.inputs[0]
    return PostOps(found), source


def _room(x: Value, operand: Node) -> int:
    """How cheaply one more post-op joins `x`, the value of `operand`. 0 for a new pass."""
    if x.source.name not in ("stages", "post_op") or len(operand.users) > 1:
        return 0
    ops = _post_ops_of(x.source)[0]
    return 1 + ops.is_affine * (1 + (not ops.takes_image))


def _joins_a_loop(x: Value, operand: Node) -> bool:
    """XLA fuses more elementwise work into the loop that makes it."""
    return x.source.name == "loop" and len(operand.users) == 1


@rule(*_POST_OPS, "div")
def _arithmetic(node: Node, *operands: Operand) -> Value | None:
    return _as_post_op(node, operands) or _loop(node, *operands)


def _as_post_op(node: Node, operands: Sequence[Operand]) -> Value | None:
    """Of the operand that has most to gain. What is cheap for XLA gets no pass of its own."""
    sides = enumerate(map(image_of, operands[: 1 if node.name in ("sub", "div") else 2]))
    images = {side: x for side, x in sides if x and x.shape == node.shape}
    if not images or any(x.dtype != node.dtype for x in node.inputs):
        return None
    room, side = max((_room(x, node.inputs[side]), side) for side, x in images.items())
    is_cheap = any(_joins_a_loop(x, node.inputs[side]) for side, x in images.items())
    skips = has_run_time(node.shape)  # XLA's loop would take what is absent too.
    if not room and (is_cheap or (node.inputs[1 - side].shape == () and not skips)):
        return None
    x, form, name = images[side], images[side].source.form, _POST_OPS.get(node.name, "multiply")
    other = aligned(operands[1 - side], x)
    is_quantized = node.name == "mul" and room and is_integer_conv(x.source)
    found = (is_quantized and scalar_operand(other, form)) or vector_operand(other, form)
    if node.name == "div":
        if found is None or not _has_inverse(node.inputs[1]):
            return None
        inverse = functools.partial(jnp.divide, np.float32(1))
        found = found[0], call(inverse, [converted(found[1], np.dtype("f4"))], found[1].shape)
    if found:
        return with_post_op(x, Arithmetic(name, found[0]), found[1])
    # Only a residual's gradient has a kernel, so the others are worth no pass of their own.
    is_free = room and _post_ops_of(x.source)[1].name == "stages"
    if other.shape != form.shape or not (name == "add" or is_free or skips):
        return None
    return with_post_op(x, Arithmetic(name, By.ELEMENT), _image(other, form, node.name))


def _has_inverse(node: Node) -> bool:
    """Whether 1 / `node` is known not to leave the range of f32 where `node` is within it."""
    while node.name in ("broadcast_in_dim", "reshape", "transpose") or (
        node.name == "convert_element_type" and node.inputs[0].dtype in KERNEL_DTYPES
    ):
        node = node.inputs[0]
    return node.name == "sqrt" or 1e-30 < abs(float(constant(node) or 0)) < 1e30


@rule("activation", "logistic")
def _activate(node: Node, operand: Operand) -> Value | None:
    x, activation = image_of(operand), node.params.get("activation", Activation("sigmoid"))
    # XLA's loops for the smooth ones are not always vectorized.
    if x and not (activation.shows_in_result and _joins_a_loop(x, *node.inputs)):
        return with_post_op(x, activation)
    return _loop(node, operand, function=activation)


@rule("convert_element_type")
def _convert(node: Node, operand: Operand) -> Value | Node | None:
    x, [source] = image_of(operand), node.inputs
    if node.params["sharding"] is not None or node.params["weak_type"]:
        return _loop(node, operand)
    sums = blocked(operand) if source.dtype == jnp.int32 and len(source.users) == 1 else None
    if sums and is_integer_conv(sums.source) and node.dtype in KERNEL_DTYPES:
        return Value(giving(sums.source, node.dtype), sums.view)
    is_narrowing = source.dtype == jnp.float32 and node.dtype in NARROW_DTYPES
    is_image = any(
        y and y.name == "conv_general_dilated" and y.inputs[0] is node for y in node.users
    )
    if is_narrowing and is_image and source.name == "input" and isinstance(operand, Node):
        # With nothing to fuse it into, XLA's loop takes ten times as long.
        return node.on([operand]).but(function=functools.partial(to_dense, dtype=node.dtype))
    if x:
        is_widening = x.source.dtype in NARROW_DTYPES and node.dtype == jnp.float32
        if is_widening and not _joins_a_loop(x, *node.inputs):
            return Value(converted(x.source, node.dtype).but(name="widen"), x.view)
        if is_narrowing and (narrow := _narrowed(x.source, node.dtype)):
            return Value(narrow, x.view)
    return _loop(node, operand)


def _narrowed(source: Node, dtype: Any) -> Node | None:
    """A norm in f32 of a narrow image, rounded again, is what one stage of that type computes."""
    ops, root = _post_ops_of(source)
    is_layer_norm = root.name == "stages" and isinstance(root.params["stages"][0].op, LayerNorm)
    # A gradient would cut any other list into steps, and round between them.
    if is_layer_norm:
        is_whole = ops.is_affine and ops.follows(SCALE, BIAS)
    else:
        if ops.with_vectors()[:3] == (CENTER, SCALE, SCALE):  # By the deviation, and a parameter.
            ops = PostOps(
                (*ops[:2], dataclasses.replace(RESCALE, by=ops.arithmetic[2].by), *ops[3:])
            )
        is_whole = ops.with_vectors().follows(CENTER, SCALE, RESCALE, BIAS)
    wide = root.inputs[0] if is_layer_norm else root
    if not is_whole or wide.name != "widen" or wide.inputs[0].dtype != dtype:
        return None

    def narrowed(node: Node, count: int) -> Node:
        """It and the post-ops after it, `count` in all, must share a stage."""
        if node is wide:
            return unwidened(node)
        changes = (
            {"op": ops[-count], "together": PostOps(ops[-count:])} if count <= len(ops) else {}
        )
        return node.but(
            inputs=[narrowed(node.inputs[0], count + 1), *node.inputs[1:]],
            aval=node.aval._replace(dtype=dtype),
            params=node.params | changes,
        )

    return narrowed(source, 1)


@rule("square")
def _square(node: Node, operand: Operand) -> Value | None:
    """Where it is only summed, `fuse` takes it with the sums of what it squares."""
    x = image_of(operand)
    if x and all(user and user.name == "reduce_sum" for user in node.users):
        squares = Node("squares", [unwidened(x.source)], x.source.aval)
        return Value(squares.but(function=lambda y: lax.square(y.astype(node.dtype))), x.view)
    return _loop(node, operand, function=lax.square)
