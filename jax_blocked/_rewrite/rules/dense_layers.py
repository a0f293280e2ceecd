"""The rule for a product with weights, which is a convolution of one tap over tokens or pixels."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.convolutions import Conv
from jax_blocked._nn.image import BYTE_DTYPES, LAYOUTS, SMALL_INTEGERS
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._nn.window import Window
from jax_blocked._rewrite.graph.facts import is_known, is_parameter
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.rules.attention import free_axes
from jax_blocked._rewrite.rules.convolutions import convolved, few_rows, has_integers, keeps_options
from jax_blocked._rewrite.rules.costs import (
    FEW_ROWS,
    count,
    gains_by_blocking,
    is_split_by_xla,
    widens_for_xla,
)
from jax_blocked._rewrite.rules.table import rule
from jax_blocked._rewrite.values.nodes import batch_of, converted, one_image
from jax_blocked._rewrite.values.value import Operand, Value, blocked, image_of
from jax_blocked._rewrite.values.view import Digit, View, merged, whole
from jax_blocked._xla.sharding import partitions
from jax_blocked._xla.symbols import has_run_time

# Shorter sequences would leave most of a tile empty, so their examples become tokens.
_LEAST_TOKENS = 8


@rule("dot_general")
def _dot(node: Node, *operands: Operand) -> Any:
    summed, paired = node.params["dimension_numbers"]
    if any(paired) or not summed[0]:
        return None
    side = _activation_side(node, operands)
    x, weights = node.inputs[side], node.inputs[1 - side]
    is_floating = x.dtype in KERNEL_DTYPES and node.dtype in (x.dtype, jnp.float32)
    fits = (
        weights.dtype in (x.dtype, node.dtype, *SMALL_INTEGERS)
        if is_floating
        else has_integers(node)
    )
    if not fits or not all(isinstance(n, int) and n for n in weights.shape) or 0 in x.shape:
        return None
    own, outer = free_axes(node, side), free_axes(node, 1 - side)
    if not keeps_options(node, x) or any(
        p for a, p in enumerate(partitions(x.aval)) if a not in own[:1]
    ):
        return None
    rows, outputs = (tuple(y.shape[a] for a in axes) for y, axes in [(x, own), (weights, outer)])
    image = image_of(operands[side], (*KERNEL_DTYPES, *BYTE_DTYPES))
    terms = math.prod(x.shape[a] for a in summed[side])
    if any(map(is_split_by_xla, node.inputs)) and not (
        image and (is_known(weights) or len(x.shape) > 3)
    ):
        return None
    if is_floating and widens_for_xla(node, count(rows), terms, math.prod(outputs)):
        return None
    pairs = list(zip(summed[side], summed[1 - side]))
    if image:  # The program may list the digits of the channels in any order.
        pairs.sort(key=lambda pair: -max((d.weight for d in image.view.axes[pair[0]]), default=0))
    inner, inputs = zip(*pairs)
    value = (image or Value.of(operands[side]).left_to_lax).transposed([*own, *inner])
    axes = *inputs, *outer

    def layer(source: Node) -> Node:
        form, window = source.form, Window.pointwise(one_image(source.form).shape[:-1])
        op = Conv(window, form.shape[-1], math.prod(outputs), 1, False, node.params["precision"])
        op = dataclasses.replace(op, is_dense_layer=True)
        source = converted(source, node.dtype) if is_floating else source
        return converted(
            convolved(op, source, operands[1 - side], axes, batch=batch_of(form)), node.dtype
        )

    if image and _sums_channels(value, len(own)):
        source = layer(value.source)
        channels: Any = View((merged([Digit(source.form.ndim - 1, 1, math.prod(outputs))]),))
        y = Value(source, View(value.view.axes[: len(own)] + channels.reshaped(outputs).axes))
    else:
        is_few = count(rows) <= FEW_ROWS and not has_run_time(rows)
        if not image and is_few and count(rows[1:]) < _LEAST_TOKENS:
            flat = value.reshaped((*rows, terms)).stored(ROW_MAJOR)
            flat = converted(flat, node.dtype) if is_floating else flat
            if not (found := few_rows(node, flat, operands[1 - side], 1 - side, axes)):
                return None
            y = Value.of(found).reshaped(rows + outputs)
        elif gains_by_blocking(node, side, count(rows), terms, math.prod(outputs)):
            tokens = value.reshaped((*_sequences(rows, x), terms))
            source = tokens.stored(LAYOUTS[1], "a dense layer reads blocks of 16 channels")
            y = Value.whole(layer(source)).reshaped(rows + outputs)
        else:
            return None
    return y.transposed([*range(len(own), len(node.shape)), *range(len(own))]) if side else y


def _activation_side(node: Node, operands: Sequence[Operand]) -> int:
    """The other is taken for the weights. Either choice gives the same values."""

    def likeness(side: int) -> Any:
        x = node.inputs[side]
        is_sequence = (
            len(x.shape) > 2 and len(x.shape) - 1 in node.params["dimension_numbers"][0][side]
        )
        return (
            not is_known(x),
            bool(blocked(operands[side])),
            is_sequence,
            not is_parameter(x),
            -side,
        )

    return max((0, 1), key=likeness)


def _sums_channels(x: Value, kept: int) -> bool:
    """Whether its axes after the first so many are the channels of its source."""
    shape = x.source.shape
    return merged(itertools.chain(*x.view.axes[kept:])) == merged([whole(len(shape) - 1, shape)])


def _sequences(rows: Shape, x: Node) -> Shape:
    """Examples and tokens. Only examples can be split among devices."""
    first, tokens = (*rows, 1)[0], math.prod(rows[1:])
    if count([tokens]) >= _LEAST_TOKENS or not isinstance(first, int):
        return first, tokens
    examples = math.gcd(first, max(jax.device_count(), x.aval.sharding.mesh.size))
    return examples, first // examples * tokens
