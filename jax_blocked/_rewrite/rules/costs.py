"""The convolutions that our kernels take, but would run slower or in more memory than lax's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from jax_blocked._nn.convolutions import Conv
from jax_blocked._nn.image import LANES
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.jaxprs import holds_images

# Less than these is lost in a call's overhead.
_NOTICED_PRODUCTS = 1 << 22
_NOTICED_FLOATS = 1 << 19
_SYMBOLIC_SIZE = 256  # What a symbol is taken to be.
# Where a window is larger than an image, XLA slides the image over it. That is slow from this many
# channels on, unless it saves as large a factor.
_WIDE = 64
_LONG_FILTER = 256
# A sum pool's weights, which are ones, would outgrow the cache with more.
MOST_POOL_TAPS = 256


def why_lax_wins(
    node: Node, op: Conv, batch: Any, *, is_blocked: bool, is_integer: bool
) -> str | None:
    """`op` is `node` as a kernel, and `is_blocked` says how its input is stored now."""
    window = op.window
    taps, before, after = map(_count, (window.shape, window.size, window.result_size))
    examples, lanes = _count([batch]), _padded(op.outputs)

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
    waste = taps / max(min(_count(window.spread_size), after * _count(window.strides)), 1)
    is_narrow = min(op.inputs, op.outputs) < _WIDE or (before == 1 and not is_blocked)
    if waste > (2 if is_narrow else _WIDE):
        return "its window is larger than its input or its result"
    if op.inputs == op.outputs == 1 and window.shape[-1] >= _LONG_FILTER:
        return f"a long filter of one channel would use one lane of {LANES}"
    is_light = taps == 1 or taps < _count(window.strides) or op.outputs < LANES // 2 <= op.inputs
    if is_light and not is_blocked and not _feeds_a_layer(node):
        return "alone it gains less than the reorders around it cost"
    return None


def _count(shape: Iterable[Any]) -> int:
    return math.prod(size if isinstance(size, int) else _SYMBOLIC_SIZE for size in shape)


def _padded(channels: int) -> int:
    return channels + -channels % LANES


def _is_small_pool(node: Node) -> bool:
    window = node.params.get("window_dimensions")
    return window is not None and _count(window) <= MOST_POOL_TAPS


def _feeds_a_layer(node: Node) -> bool:
    waiting, seen = [node], {node}
    while waiting:
        users = {user for user in waiting.pop().users if user and user not in seen}
        if any(holds_images(user) or _is_small_pool(user) for user in users):
            return True
        seen |= users
        waiting += users
    return False
