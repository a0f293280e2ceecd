"""An image whose squares are summed passes through the stage that gives both its sums.

The gradients that come back from both then join the image's own in one pass, which rounds once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._nn.norms import Moments
from jax_blocked._nn.post_ops import CENTER, By
from jax_blocked._nn.primitive import run
from jax_blocked._nn.stages import Stage
from jax_blocked._rewrite.graph.graph import Graph, Node, ordered
from jax_blocked._rewrite.passes.emit import channel_sums, evaluate
from jax_blocked._rewrite.values.nodes import one_image
from jax_blocked._xla.primitive import changing_as

_MOST_STEPS = 16  # From a sum to the mean.


def with_moments(graph: Graph) -> Graph:
    if not any(node.name == "squares" for node in graph.nodes):
        return graph
    # By the image, the rank of its sums and whether it is squared. Given the new `sums` node.
    found: dict[tuple[Node, int, bool], Callable[[Node], Node]] = {}
    operands: dict[Node, Node] = {}  # The new ones, of post-ops.

    def recentered(moments: Node, centered: Node, sums: Node) -> Node:
        inputs = [moments, operands[centered]]
        return sums.but(name="call", inputs=inputs, function=lambda found, x: found[2](x))

    def moments_of(function: Any, inputs: list[Node], sums: Node) -> Node:
        function = functools.partial(function, one_image(inputs[0].form), len(sums.shape) - 1)
        return Node("moments", inputs, None, {}, function, sums.equation, sums.origin)

    def change(old: Node, node: Node) -> Node | None:
        if node.name == "sums":
            is_squared = old.inputs[0].name == "squares"
            image = old.inputs[0].inputs[0] if is_squared else old.inputs[0]
            make = found.get((image, len(node.shape), is_squared))
            return make and make(node)
        if node.name == "post_op":
            operands[old] = node.inputs[-1]
        for centered, total, center_of in _variances(old):
            key = centered, len(total.shape), True
            if key not in found:
                moments = moments_of(functools.partial(_two_passes, center_of), [node], total)
                found[old, key[1], False] = functools.partial(_result, moments, 1)
                found[key] = functools.partial(recentered, moments, centered)
                return moments.result(0, node.aval)
        for sums in _summed_squares(old):
            if (old, rank := len(sums.shape), True) in found:
                continue
            # The variance's center costs nothing there, and then joins the post-ops that follow.
            is_centered = _is_centered(node, rank)
            moments = moments_of(_moments, list(node.inputs) if is_centered else [node], sums)
            for squared in False, True:
                found[old, rank, squared] = functools.partial(_result, moments, 1 + squared)
            x = moments.result(0, node.aval)
            node = node.but(inputs=[x, node.inputs[1]]) if is_centered else x
        return node

    return graph.mapped(change)


def _read_by(node: Node, name: str) -> list[Node]:
    return [x for x in node.users if x and x.name == name and x.inputs[0] is node]


def _summed_squares(image: Node) -> list[Node]:
    sums = (x for squares in _read_by(image, "squares") for x in _read_by(squares, "sums"))
    return sorted(sums, key=lambda x: len(x.shape))


def _is_centered(node: Node, rank: int) -> bool:
    op = node.params["op"] if node.name == "post_op" else None
    return bool(
        op and op.name == CENTER.name and op.by != By.ELEMENT and len(node.inputs[1].shape) <= rank
    )


def _variances(image: Node) -> Iterator[tuple[Node, Node, Callable[[Any], Any]]]:
    """The image less its mean, whose squares are summed; its own sums; and the mean of those."""
    for total in _read_by(image, "sums"):
        rank, wide = len(total.shape), [image, *_read_by(image, "widen")]
        for centered in (y for x in wide for y in _read_by(x, "post_op") if _is_centered(y, rank)):
            if not any(len(sums.shape) == rank for sums in _summed_squares(centered)):
                continue
            steps = ordered(centered.inputs[1:], {total})
            is_plain = all(x.function or x.name == "constant" for x in steps)
            if is_plain and len(steps) <= _MOST_STEPS and any(total in x.inputs for x in steps):
                yield centered, total, functools.partial(_last_value, steps, total)


def _last_value(steps: list[Node], first: Node, value: Any) -> Any:
    return evaluate(steps, {first: value})[steps[-1]]


def _result(moments: Node, index: int, sums: Node) -> Node:
    return moments.result(index, sums.aval)


def _moments(form: Form, depth: int, x: jax.Array, center: Any = None) -> Any:
    center = jnp.zeros(form.shape[-1], x.dtype) if center is None else jnp.asarray(center)
    function: Any = functools.partial(run, (Stage(Moments(form)),))
    for _ in range(depth):
        function = jax.vmap(function, (0, None if center.ndim == 1 else 0))
    return function(jnp.asarray(x), center)


def _two_passes(center_of: Callable[[Any], Any], form: Form, depth: int, x: jax.Array) -> Any:
    """The image, its sums, and its sums of squares as a function of their center.

    The first pass finds that center. Only the second has a derivative, which serves both.
    """
    total = channel_sums(lax.stop_gradient(x), form, depth)
    fixed = lax.stop_gradient(center_of(total)).astype(total.dtype)
    x, sums, squares = _moments(form, depth, x, fixed)
    count = math.prod(x.shape[depth : x.ndim - len(form.stored_shape)] + form.shape[:-1])
    finite = jnp.where(jnp.isfinite(sums), sums, 0)

    def around(center: jax.Array) -> jax.Array:
        shift = jnp.where(jnp.isfinite(fixed), center.astype(total.dtype) - fixed, 0)
        return squares - shift * (2 * finite - jnp.asarray(count, total.dtype) * shift)

    return x, changing_as(total, sums), around
