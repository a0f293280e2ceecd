"""Recognizes layer and RMS norms. Other norms need no pattern: they are sums and an epilogue."""

from __future__ import annotations

import dataclasses
import itertools
import math

from jax_blocked._rewrite.graph import Node, constant


def recognize_layer_norm(node: Node) -> None:
    """Makes `centered * rsqrt(variance + epsilon)` one node, wherever a scale stands between."""
    if node.name == "div" and (root := _peeled(node.inputs[1])).name == "sqrt":
        _recast(node, node.inputs[0], node.inputs[1], root)
    if node.name != "mul":
        return
    for a, b in itertools.permutations(node.inputs):
        if (root := _peeled(b)).name == "rsqrt" and _recast(node, a, b, root):
            return
        for factor, scale in itertools.permutations(b.inputs) if b.name == "mul" else ():
            if (root := _peeled(factor)).name == "rsqrt":
                normalized = dataclasses.replace(node, inputs=[a, factor])
                if _recast(normalized, a, factor, root):
                    node.recast("mul", [normalized, scale])
                    return


def _recast(node: Node, centered: Node, deviation: Node, root: Node) -> bool:
    """`root` is the square root within `deviation`."""
    total = _peeled(root.inputs[0])
    if (
        total.name != "add"
        or centered.shape != node.shape
        or len(deviation.shape) != len(node.shape)
    ):
        return False
    axes = [axis for axis, size in enumerate(node.shape) if deviation.shape[axis] != size]
    if len(axes) != 1:
        return False
    for variance, epsilon in itertools.permutations(total.inputs):
        if constant(epsilon) is None or _count(variance) != _count(deviation):
            continue
        x = _uncentered(centered, axes[0])
        is_centered = x is not None and _is_variance(variance, x, axes[0])
        if not is_centered:
            # Flax's RMS norm subtracts a mean of zero.
            x = (
                centered.inputs[0]
                if centered.name == "sub" and constant(centered.inputs[1]) == 0
                else centered
            )
        if (
            x
            and x.shape == node.shape
            and (is_centered or _squared(_mean_of(variance, axes[0])) is x)
        ):
            node.recast(
                "layer_norm",
                [x],
                axis=axes[0],
                epsilon=float(constant(epsilon)),
                centered=is_centered,
            )
            return True
    return False


def _count(node: Node) -> int:
    return math.prod(node.shape)


def _peeled(node: Node) -> Node:
    """Without what only adds or drops axes of size 1, or chooses a known branch."""
    while True:
        if node.name == "select_n" and (which := constant(node.inputs[0])) is not None:
            node = node.inputs[1 + int(which)]
            continue
        if node.name not in ("broadcast_in_dim", "reshape", "squeeze"):
            return node
        order = node.params.get("broadcast_dimensions", ())
        sizes = ([size for size in own.shape if size != 1] for own in (node, node.inputs[0]))
        if (
            next(sizes) != next(sizes)
            or list(order) != sorted(order)
            or (node.name == "reshape" and node.params["dimensions"])
        ):
            return node
        node = node.inputs[0]


def _mean_of(node: Node, axis: int) -> Node | None:
    node = _peeled(node)
    if (
        node.name != "div"
        or (total := _peeled(node.inputs[0])).name != "reduce_sum"
        or _count(total) != _count(node)
    ):
        return None
    [x] = total.inputs
    return (
        x
        if tuple(total.params["axes"]) == (axis,) and constant(node.inputs[1]) == x.shape[axis]
        else None
    )


def _squared(node: Node | None) -> Node | None:
    return node.inputs[0] if node and node.name == "square" else None


def _uncentered(node: Node | None, axis: int) -> Node | None:
    """The `x` of `x - mean(x)`."""
    if node is None or node.name != "sub":
        return None
    x, mean = node.inputs
    kept = tuple(1 if index == axis else size for index, size in enumerate(x.shape))
    return x if mean.shape == kept and _mean_of(mean, axis) is x else None


def _is_variance(node: Node, x: Node, axis: int) -> bool:
    node = _peeled(node)
    if node.name == "max":
        return any(
            constant(a) == 0 and _count(b) == _count(node) and _is_variance(b, x, axis)
            for a, b in itertools.permutations(node.inputs)
        )
    if node.name != "sub":
        return _uncentered(_squared(_mean_of(node, axis)), axis) is x
    squares, square = node.inputs
    mean = _squared(_peeled(square))
    aligned = squares.shape == square.shape
    return (
        aligned
        and mean is not None
        and _mean_of(mean, axis) is x
        and _squared(_mean_of(squares, axis)) is x
    )
