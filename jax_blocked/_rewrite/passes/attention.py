"""Recognizes attention: a product, steps on its scores that include a softmax, and a product."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_blocked._nn.attention import MOST_SCORE_OPS
from jax_blocked._nn.image import NARROW_DTYPES
from jax_blocked._nn.lowering import KERNEL_DTYPES
from jax_blocked._rewrite.graph.facts import constant
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.match import Pattern, Rewrite
from jax_blocked._rewrite.passes.masks import compact, conditions, is_view, moved_view, spread
from jax_blocked._rewrite.passes.softmax import followed
from jax_blocked._rewrite.rules.attention import Formula, Step, free_axes, is_worth_a_kernel
from jax_blocked._rewrite.rules.costs import count
from jax_blocked._rewrite.values.nodes import call
from jax_blocked._rewrite.values.value import Value
from jax_blocked._rewrite.values.view import View, merged, whole

_MOST_NODES = 32  # Between the two products.
_FEW_QUERIES, _SMALL_CACHE = 8, 1 << 16
_ARITHMETIC = {"mul": "multiply", "div": "divide", "add": "add", "sub": "add"}


def _paths(node: Node, length: int = _MOST_NODES) -> Iterator[list[Node]]:
    """From a product to `node`, through arrays of one size that nothing else reads."""
    if len(node.users) != 1 or node.dtype not in KERNEL_DTYPES or length == 0:
        return
    if node.name == "dot_general":
        yield [node]
        return
    sides = {"mul": [0, 1], "add": [0, 1], "select_n": [1, 2]}.get(node.name, [0])
    for x in (node.inputs[side] for side in sides if side < len(node.inputs)):
        if hasattr(x.aval, "shape") and math.prod(x.shape) == math.prod(node.shape):
            yield from ([*path, node] for path in _paths(x, length - 1))


def _masks(cond: Node, holds: bool, fill: Any, view: View) -> list[Step]:
    return [
        Step(
            "above" if c.is_strict else "at_least",
            view,
            [spread(x, view.shape) for x in c.sides],
            float(fill),
        )
        for c in conditions(cond, holds)
    ]


def _hiding(bias: Node) -> Node | None:
    """What it selects by, if it is 0 where that holds and else -inf, or the other way round."""
    is_choice = bias.name == "select_n" and bias.inputs[0].dtype == bool
    return bias if is_choice and {constant(x) for x in bias.inputs[1:]} == {0, -np.inf} else None


def _steps(node: Node, scores: Node, view: View) -> list[Step] | None:
    """What `node` does to `scores`, which are that view of the first product."""
    others = [x for x in node.inputs if x is not scores]
    if node.name == "convert_element_type":
        return []
    if node.name == "select_n" and len(others) == 2 and others[0].dtype == bool:
        fill = constant(others[1])
        return None if fill is None else _masks(others[0], node.inputs[2] is scores, fill, view)
    if node.name not in _ARITHMETIC:
        return None
    moves, bias = list[Node](), others[0]
    while is_view(bias):
        moves, bias = [bias, *moves], bias.inputs[0]
    if node.name == "add" and _hiding(bias):
        cond = bias.inputs[0]
        for move in moves if cond.shape else ():
            cond = move.but(
                inputs=[cond], aval=move.aval.update(dtype=np.dtype(bool), weak_type=False)
            )
        return _masks(cond, constant(bias.inputs[2]) == 0, -np.inf, view)
    x = compact(others[0])
    if node.name == "sub":
        x = Value(call(jnp.negative, [x.source], x.source.shape), x.view)
    return [Step(_ARITHMETIC[node.name], view, [spread(x, view.shape)])]


def _rounded(steps: list[Step], node: Node, view: View) -> list[Step]:
    """In a narrow type, a large bias absorbs a row's scores, and a fill may become infinite."""
    is_early = all(step.name != "softmax" for step in steps)
    if not (
        is_early
        and node.dtype in NARROW_DTYPES
        and node.name in ("add", "sub", "convert_element_type")
    ):
        return steps
    with np.errstate(over="ignore"):
        steps = [
            step._replace(fill=float(np.float32(step.fill).astype(node.dtype))) for step in steps
        ]
    return steps + [Step(node.dtype.name, view)] * bool(steps and steps[-1].name == "add")


def _is_read_in_place(x: Node, widths: Sequence[int]) -> bool:
    """For a few queries, a copy of a cache would take longer than all the rest."""
    moves: list[Node] = []
    while is_view(x):
        moves, x = [x, *moves], x.inputs[0]
    view = followed(moves, View.identity(x.shape))
    digits = [digit for axis in widths for digit in view.axes[axis]] if view else []
    is_last = digits and digits[-1][:2] == (len(x.shape) - 1, 1)
    is_copied = x.name in ("slice", "dynamic_slice", "result", "gather", "convert_element_type")
    return count(x.shape) <= _SMALL_CACHE or bool(is_last and not is_copied)


def _has_plain_precision(product: Node) -> bool:
    """An algorithm may only name the types that the kernels take anyway."""
    precision, kind = (
        product.params["precision"],
        {"bfloat16": "BF16", "float16": "F16"}.get(product.inputs[0].dtype.name, "F32"),
    )
    is_plain = isinstance(precision, tuple | None) or str(precision) == f"{kind}_{kind}_F32"
    return is_plain and all(x.dtype in KERNEL_DTYPES for x in (product, *product.inputs))


def _attention(node: Node) -> Node | None:
    found = (_formula(node, side, path) for side in (0, 1) for path in _paths(node.inputs[side]))
    return next(filter(None, found), None) if _has_plain_precision(node) else None


def _formula(node: Node, side: int, path: list[Node]) -> Node | None:
    first, steps = path[0], list[Step]()
    if sum(x.name == "softmax" for x in path) != 1 or not _has_plain_precision(first):
        return None
    if 0 in (*first.shape, *first.inputs[0].shape, *node.shape):
        return None
    view = View.identity(first.shape)
    for scores, step in itertools.pairwise(path):
        if step.name == "softmax":
            if not (moved := followed(step.params["moves"], view)):
                return None
            view = moved
            steps.append(
                Step("softmax", View(tuple(view.axes[axis] for axis in step.params["axes"])))
            )
        elif moved := moved_view(step, view):
            view = moved
        elif step.shape == scores.shape and (more := _steps(step, scores, view)) is not None:
            steps = _rounded(steps + more, step, view)
        else:
            return None
    at = next(i for i, step in enumerate(steps) if step.name == "softmax")
    is_linear = all(step.name != "add" and step.fill == 0 for step in steps[at + 1 :])
    if not is_linear or len(steps) > MOST_SCORE_OPS:
        return None

    def has_just(digits: Any, axes: Any) -> bool:
        inner_last = sorted(digits, key=lambda digit: (digit.axis, -digit.weight))
        return merged(inner_last) == merged(whole(axis, first.shape) for axis in axes)

    (widths, batch), (summed, paired) = (x.params["dimension_numbers"] for x in (first, node))
    start = len(batch[0])
    end = start + len(free_axes(first, 0))
    for keys, axes in enumerate([range(start, end), range(end, len(first.shape))]):
        fits = has_just(steps[at].view.digits, axes) and steps[at].view.digits
        if (
            fits
            and has_just([d for axis in summed[side] for d in view.axes[axis]], axes)
            and has_just([d for axis in paired[side] for d in view.axes[axis]], range(start))
        ):
            formula = Formula(first, 1 - keys, node, side, view, steps)
            inputs = [first.inputs[1 - keys], first.inputs[keys], node.inputs[1 - side]]
            inputs += [x.source for step in steps for x in step.operands]
            queries = count(first.shape[start:]) // count(first.shape[a] for a in axes)
            caches = zip(inputs[1:], (widths[keys], free_axes(node, 1 - side)))
            is_cheap = queries > _FEW_QUERIES or all(itertools.starmap(_is_read_in_place, caches))
            if is_cheap and is_worth_a_kernel(formula):
                return node.but(name="attention", inputs=inputs, params={"formula": formula})
    return None


ATTENTION: list[Rewrite] = [(Pattern("dot_general"), _attention)]
