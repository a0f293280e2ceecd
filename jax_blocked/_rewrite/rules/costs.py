"""The products that our kernels take, but would run slower or in more memory than lax's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from jax_blocked._layout.form import Form
from jax_blocked._nn.convolutions import Conv
from jax_blocked._nn.image import LANES, SMALL_INTEGERS
from jax_blocked._rewrite.graph.facts import ELEMENTWISE, is_known
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.jaxprs import holds_images, holds_layers
from jax_blocked._xla.symbols import at_bounds, has_run_time, is_attribute

# Less than these is lost in a call's overhead.
_NOTICED_PRODUCTS = 1 << 22
_NOTICED_FLOATS = 1 << 19
_NOTICED_PADDING = 1 << 16  # In a loop of XLA's.
_SYMBOLIC_SIZE = 256  # What a symbol is taken to be.
# Where a window is larger than an image, XLA slides the image over it. That is slow from this many
# channels on, unless it saves as large a factor.
_WIDE = 64
_LONG_FILTER = 256
# A sum pool's weights, which are ones, would outgrow the cache with more.
MOST_POOL_TAPS = 256
# With no more rows, a dense layer's time is that of reading its weights, which packing shortens.
FEW_ROWS = 32
_LEAST_WEIGHTS = 1 << 16  # XLA multiplies a few rows by fewer before a call has started.
# The multiplications for each element that a dense layer reads or writes, which pay for a reorder.
_LEAST_REUSE = 32
# With less, starting threads or packing the weights takes most of its time.
_LEAST_PRODUCTS, _LEAST_ROWS = 1 << 21, 16
# These keep an array blocked.
_KEEPING = {
    "activation",
    "layer_norm",
    "square",
    "reshape",
    "transpose",
    "split",
    "result",
    "slice",
}
_KEEPING |= {"concatenate", "broadcast_in_dim", "quantize", "squeeze", *ELEMENTWISE}


def why_lax_wins(
    node: Node, op: Conv, batch: Any, *, is_blocked: bool, is_integer: bool
) -> str | None:
    """`op` is `node` as a kernel, and `is_blocked` says how its input is stored now."""
    window = op.window
    taps, before, after = map(count, (window.shape, window.size, window.result_size))
    examples, lanes = count([batch]), _padded(op.outputs)

    stored = before * (op.inputs if op.dense_input else _padded(op.inputs))
    needed = (stored if is_blocked else before * op.inputs) + after * op.outputs
    if examples * (stored + after * lanes - 2 * needed) > _NOTICED_FLOATS:
        return f"blocks of {LANES} channels would more than double its memory"

    if (
        op.groups != 1
        or is_integer
        or examples * max(before, after) * taps * op.inputs * lanes < _NOTICED_PRODUCTS
    ):
        return None
    # Each result pixel takes all taps, and so does each input pixel in the gradient.
    waste = taps / max(min(count(window.spread_size), after * count(window.strides)), 1)
    is_narrow = min(op.inputs, op.outputs) < _WIDE or (before == 1 and not is_blocked)
    if waste > (2 if is_narrow else _WIDE):
        return "its window is larger than its input or its result"
    if op.inputs == op.outputs == 1 and window.shape[-1] >= _LONG_FILTER:
        return f"a long filter of one channel would use one lane of {LANES}"
    is_light = taps == 1 or taps < count(window.strides) or op.outputs < LANES // 2 <= op.inputs
    if is_light and not is_blocked and not _reaches(node, _is_image_layer):
        return "alone it gains less than the reorders around it cost"
    return None


def ends_in_padding(node: Node, form: Form) -> bool:
    """Whether an elementwise step after the last layer would mostly run on padding, as the `tanh`
    that ends a generator would."""
    stored, present = count(form.stored_shape), count(form.shape)
    is_sparse = stored >= 4 * present and stored - present > _NOTICED_PADDING
    return is_sparse and not _reaches(node, _is_image_layer)


def is_large(weights: int) -> bool:
    return weights >= _LEAST_WEIGHTS


def is_split_by_xla(x: Node) -> bool:
    """Whether a mesh may shard it along any axis, which its type does not tell."""
    mesh = x.aval.sharding.mesh
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def widens_for_xla(node: Node, rows: int, inputs: int, outputs: int) -> bool:
    """Whether a dense layer's result is large and leaves the blocks, as logits do. It would then
    be stored twice."""
    is_wide = outputs > inputs and rows * outputs > _NOTICED_FLOATS
    return is_wide and not has_run_time(node.shape) and not _feeds_a_layer(node)


def gains_by_blocking(node: Node, side: int, rows: int, inputs: int, outputs: int) -> bool:
    """Whether a dense layer should reorder its activation, which is on that side."""
    x, weights = node.inputs[side], node.inputs[1 - side]
    # XLA is slow at those, and would take the rows that are absent too.
    if weights.dtype in SMALL_INTEGERS or has_run_time(x.shape):
        return min(inputs, outputs) >= LANES
    # Projections of one input share its reorder.
    shared = sum(count(y.shape) // rows for y in x.users if y and y.name == "dot_general")
    narrows = inputs > shared and rows * inputs > _NOTICED_FLOATS
    if narrows or inputs * shared < _LEAST_REUSE * (inputs + shared):
        return False
    if rows <= FEW_ROWS and is_known(weights):
        return is_large(inputs * outputs)
    # Alone, a large product is as fast in XLA.
    return (
        rows * inputs * shared >= _LEAST_PRODUCTS and rows >= _LEAST_ROWS and _feeds_a_layer(node)
    )


def _feeds_a_layer(node: Node) -> bool:
    return _reaches(
        node, lambda x: x.name == "attention" or holds_layers(x), lambda x: x.name in _KEEPING
    )


def count(shape: Iterable[Any]) -> int:
    return math.prod(at_bounds(size) if is_attribute(size) else _SYMBOLIC_SIZE for size in shape)


def _padded(channels: int) -> int:
    return channels + -channels % LANES


def _is_image_layer(node: Node) -> bool:
    window = node.params.get("window_dimensions")
    return holds_images(node) or (window is not None and count(window) <= MOST_POOL_TAPS)


def _reaches(
    node: Node, is_goal: Callable[[Node], bool], passes: Callable[[Node], bool] = lambda _: True
) -> bool:
    waiting, seen = [node], {node}
    while waiting:
        users = {user for user in waiting.pop().users if user and user not in seen}
        if any(map(is_goal, users)):
            return True
        seen |= users
        waiting += filter(passes, users)
    return False
