"""Recognizes the rounding of an array to 8 bits, and the zero point of an integer product."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_blocked._nn.image import BYTE_DTYPES
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._rewrite.graph.facts import constant
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.match import ANY, Pattern, Rewrite


def _quantize(node: Node) -> Node | None:
    """`round(x / divisor + offset)`, converted. Either operand may be missing."""
    rounded = _unclipped(node.inputs[0], node.dtype)
    if rounded.name != "round" or rounded.dtype not in KERNEL_DTYPES:
        return None
    if rounded.params["rounding_method"] != lax.RoundingMethod.TO_NEAREST_EVEN:
        return None
    x = _unclipped(rounded.inputs[0], node.dtype)
    for pattern in _SCALED:
        for found in pattern.matches(x, {}):
            if found["x"].shape == node.shape:
                names = [name for name in ("x", "divide", "add") if name in found]
                return node.recognized("quantize", [found[n] for n in names], steps=names[1:])
    return None


def _unclipped(node: Node, dtype: Any) -> Node:
    """Without the clipping that the conversion would do anyway."""
    limits = jnp.iinfo(dtype)
    for x, bound in (node.inputs, node.inputs[::-1]) if node.name in ("min", "max") else ():
        if (number := constant(bound)) is not None and x.shape == node.shape:
            is_idle = number >= limits.max if node.name == "min" else number <= limits.min
            return _unclipped(x, dtype) if is_idle else node
    return node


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
_SPREAD = Pattern("broadcast_in_dim", label="spread", where=lambda x: x.dtype in BYTE_DTYPES)
_SUMS = Pattern("conv_general_dilated", [ANY, ANY], "sums", alone=True)
QUANTIZING: list[Rewrite] = [
    (Pattern("convert_element_type", where=lambda x: x.dtype in BYTE_DTYPES), _quantize),
    (
        Pattern("sub", [_SUMS, Pattern("conv_general_dilated", [_SPREAD, ANY], "offsets")]),
        _conv_zero_point,
    ),
    (Pattern("dot_general", [_SPREAD, Pattern(label="weights")]), _dot_of_zero_points),
]
