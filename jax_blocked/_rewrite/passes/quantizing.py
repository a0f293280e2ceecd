"""Recognizes the rounding of an array to 8 bits, and the zero point of an integer product."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_blocked._nn.image import BYTE_DTYPES
from jax_blocked._nn.integer_conv import MOST_SMALL
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._nn.post_ops import RINT, Clip
from jax_blocked._rewrite.graph.facts import constant, earliest_equals, is_known
from jax_blocked._rewrite.graph.graph import Graph, Node, ordered
from jax_blocked._rewrite.graph.match import ANY, Pattern, Rewrite

_MOST_BIAS = 2**23  # Sums that f32 would round are then at least twice as large.


def _quantize(node: Node) -> Node | None:
    """`round(x / divisor + offset) + zero_point`, clipped and converted.

    Any operand may be missing. Its steps are post-ops, or the names of those that take an operand.
    """
    limits = jnp.iinfo(node.dtype)
    whole, low, high = _unclipped(node.inputs[0], limits.min, limits.max)
    for after in (found for pattern in _SHIFTED for found in pattern.matches(whole, {})):
        [x] = after["rounded"].inputs
        if "zero_point" not in after:
            x, low, high = _unclipped(x, low, high)
        for found in (found for pattern in _SCALED for found in pattern.matches(x, {})):
            if found["x"].shape != node.shape:
                continue
            steps: list[Any] = [name for name in ("divide", "add") if name in found]
            inputs = [found[name] for name in ("x", *steps)]
            if "zero_point" in after:
                steps += RINT, "add" if whole.name == "add" else "subtract"
                inputs.append(after["zero_point"])
            steps += [Clip(low=low, high=high)] * (high - low < limits.max - limits.min)
            only_scales = "add" not in found and "zero_point" not in after
            is_small = high <= MOST_SMALL and (low == 0 or (only_scales and _keeps_sign(found)))
            return node.recognized("quantize", inputs, steps=tuple(steps), is_small=is_small)
    return None


def _keeps_sign(found: Mapping[str, Node]) -> bool:
    """Whether a relu's result is divided by nothing, or by known positive scales."""
    x = _unmoved(found["x"])
    if x.name != "activation" or x.params["activation"].name not in ("relu", "relu6"):
        return False
    scale = _unmoved(found["divide"]) if "divide" in found else None
    return scale is None or (
        is_known(scale) and bool(np.all(np.asarray(scale.params["value"]) > 0))
    )


def with_shared_rounding(graph: Graph) -> Graph:
    """Two layers that read one image each round it, by scales that are equal but not the same.

    Done once, that can join the layer that makes the image, which then stores only the integers.
    """
    roundings = {node for node in graph.nodes if _gives_bytes(node)}
    equals = earliest_equals(ordered(roundings))
    kept: dict[Node, Node] = {}

    def share(old: Node, node: Node) -> Node | None:
        return kept.setdefault(equals[old], node) if old in roundings else None

    return graph.mapped(share) if roundings else graph


def _gives_bytes(node: Node) -> bool:
    return node.name == "convert_element_type" and node.dtype in BYTE_DTYPES


def _unclipped(node: Node, low: int, high: int) -> tuple[Node, int, int]:
    """What it clips, and the bounds. Whole ones around 0 commute with rounding and each other."""
    for x, bound in (node.inputs, node.inputs[::-1]) if node.name in ("min", "max") else ():
        if (number := constant(bound)) is None or x.shape != node.shape:
            continue
        number = min(float(number), high) if node.name == "min" else max(float(number), low)
        if node.name == "min" and number in range(high + 1):
            return _unclipped(x, low, int(number))
        if node.name == "max" and number in range(low, 1):
            return _unclipped(x, int(number), high)
    return node, low, high


def _rounds_to_even(node: Node) -> bool:
    is_even = node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return is_even and node.dtype in KERNEL_DTYPES


def _unmoved(node: Node) -> Node:
    return _unmoved(node.inputs[0]) if node.name in ("broadcast_in_dim", "reshape") else node


def _is_whole(node: Node) -> bool:
    node = _unmoved(node)
    if node.name == "convert_element_type":
        return jnp.issubdtype(node.inputs[0].dtype, jnp.integer) or _is_whole(node.inputs[0])
    return is_known(node) and not np.any(np.asarray(node.params["value"], np.float64) % 1)


def _float_bias(node: Node, total: Node, sums: Node, bias: Node) -> Node | None:
    """Adds a small int32 bias after the conversion, where it fuses. Nothing can wrap or cancel."""
    known, (x, kernel, *_) = _unmoved(bias), sums.inputs
    if not is_known(known) or x.dtype not in BYTE_DTYPES or sums.shape != node.shape:
        return None
    terms = math.prod(kernel.shape) // kernel.shape[sums.params["dimension_numbers"].rhs_spec[0]]
    if not isinstance(terms, int) or terms * 255**2 + _MOST_BIAS >= 2**31:
        return None
    if np.any(abs(np.asarray(known.params["value"], np.int64)) > _MOST_BIAS):
        return None
    wide = [
        node.but(inputs=[each], aval=each.aval.update(dtype=node.dtype, weak_type=False))
        for each in (sums, bias)
    ]
    return total.but(inputs=wide, aval=node.aval, users=node.users)


def _conv_zero_point(node: Node, sums: Node, offsets: Node, spread: Node) -> Node | None:
    """The convolution of a difference, as the difference of two."""
    (x, kernel), [zero_point] = sums.inputs, spread.inputs
    batch = sums.params["dimension_numbers"].lhs_spec[0]
    is_alike = offsets.inputs[1] is kernel and offsets.params == sums.params
    if not is_alike or (spread.shape, spread.dtype) != (x.shape, x.dtype):
        return None
    if node.dtype != jnp.int32 or not set(_varying_axes(spread)) <= {batch}:
        return None
    return node.recognized(sums.name, [x, kernel, zero_point], **sums.params)


def _varying_axes(spread: Node) -> list[int]:
    sizes = zip(spread.params["broadcast_dimensions"], spread.inputs[0].shape)
    return [axis for axis, size in sizes if size != 1]


def _dot_of_zero_points(node: Node, spread: Node, weights: Node) -> Node | None:
    """Each row has one value throughout, which so multiplies the sums of the weights."""
    (contracted, inner), batch = node.params["dimension_numbers"]
    if node.dtype != jnp.int32 or any(batch) or set(contracted) & set(_varying_axes(spread)):
        return None
    if not {spread.dtype, weights.dtype} <= set(BYTE_DTYPES):
        return None
    rows = [1 if axis in contracted else size for axis, size in enumerate(spread.shape)]
    spreading = functools.partial(
        lax.broadcast_in_dim, shape=rows, broadcast_dimensions=spread.params["broadcast_dimensions"]
    )

    def product(zero_point: Any, weights: Any) -> Any:
        sums = weights.astype(node.dtype).sum(tuple(inner), dtype=node.dtype)
        return lax.dot_general(
            spreading(zero_point).squeeze(tuple(contracted)).astype(node.dtype),
            sums,
            (((), ()), ((), ())),
        )

    inputs = [*spread.inputs, weights]
    return node.but(name="outer product", inputs=inputs, params={}, function=product)


_X = Pattern(label="x")
_DIVIDED = Pattern("div", [_X, Pattern(label="divide")], alone=True)
_SCALED = Pattern("add", [_DIVIDED, Pattern(label="add")], alone=True), _DIVIDED, _X
_ROUNDED = Pattern("round", label="rounded", where=_rounds_to_even)
_ZERO_POINT = Pattern(label="zero_point", where=_is_whole)
_SHIFTED = _ROUNDED, *(Pattern(name, [_ROUNDED, _ZERO_POINT]) for name in ("add", "sub"))
_SPREAD = Pattern("broadcast_in_dim", label="spread", where=lambda x: x.dtype in BYTE_DTYPES)
_SUMS = Pattern("conv_general_dilated", [ANY, ANY], "sums", alone=True)
_BIASED = Pattern(
    "add",
    [Pattern("conv_general_dilated", label="sums", alone=True), Pattern(label="bias")],
    "total",
    where=lambda x: x.dtype == jnp.int32,
    alone=True,
)
QUANTIZING: list[Rewrite] = [
    (
        Pattern(
            "convert_element_type",
            [_BIASED],
            where=lambda x: x.dtype == jnp.float32 and not x.aval.weak_type,
        ),
        _float_bias,
    ),
    (Pattern("convert_element_type", where=_gives_bytes), _quantize),
    (
        Pattern("sub", [_SUMS, Pattern("conv_general_dilated", [_SPREAD, ANY], "offsets")]),
        _conv_zero_point,
    ),
    (Pattern("dot_general", [_SPREAD, Pattern(label="weights")]), _dot_of_zero_points),
]
