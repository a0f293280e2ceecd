"""The rule for attention, which gives each of the program's axes its role."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.attention import Attention, Heads, Order, ScoreOp
from jax_blocked._nn.image import LANES, LAYOUTS, Held, Slot, image_form
from jax_blocked._nn.primitive import run
from jax_blocked._nn.stages import Stage
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.rules.costs import count, is_split_by_xla
from jax_blocked._rewrite.rules.table import rule
from jax_blocked._rewrite.values.nodes import call, converted
from jax_blocked._rewrite.values.value import Operand, Value, dense, image_of
from jax_blocked._rewrite.values.view import Digit, View, merged
from jax_blocked._xla.sharding import partitions

# With fewer scores in a head, or in all, its set-up outweighs what it gains.
_LEAST_SCORES, _LEAST_IN_ALL = 64, 256


class Step(NamedTuple):
    """A score op. Its operands have the shape of `view`, which is one of the first product."""

    name: str
    view: View
    operands: Sequence[Value] = ()
    fill: float = 0.0


class Formula(NamedTuple):
    first: Node  # The product that gives the scores.
    query_side: int
    second: Node
    score_side: int
    view: View  # The operand of the second product, as one of the first.
    steps: Sequence[Step]


def free_axes(product: Node, side: int) -> list[int]:
    summed, paired = product.params["dimension_numbers"]
    return [
        a for a in range(len(product.inputs[side].shape)) if a not in (*summed[side], *paired[side])
    ]


def _size(x: Any, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def is_worth_a_kernel(formula: Formula) -> bool:
    """Only its examples and its tokens may be symbolic, and only the first axis sharded."""
    first, second, q = formula.first, formula.second, formula.first.inputs[formula.query_side]
    summed, paired = (axes[formula.query_side] for axes in first.params["dimension_numbers"])
    values = second.inputs[1 - formula.score_side]
    fixed = [
        _size(q, summed),
        _size(q, [a for a in paired if a]),
        _size(values, free_axes(second, 1 - formula.score_side)),
    ]
    is_sharded = any(any(partitions(x.aval)) for x in (first, second))
    return (
        all(isinstance(size, int) for size in fixed)
        and not is_split_by_xla(q)
        and count(first.shape[len(paired) :]) >= _LEAST_SCORES
        and count(first.shape) >= _LEAST_IN_ALL
        and (
            not is_sharded or (0 in paired and partitions(q.aval)[0] == partitions(second.aval)[0])
        )
    )


def _roles(q: Operand, product: Node, side: int, sharing: Sequence[int]) -> list[list[int]]:
    """The queries' axes that are examples, heads of keys, heads that share one, and tokens.

    As tokens, the axes `sharing` a mask or a bias would each need a copy of it.
    """
    shape, image = product.inputs[side].shape, image_of(q)
    paired, free = list(product.params["dimension_numbers"][1][side]), free_axes(product, side)
    channel = image and len(image.source.shape) - 1
    inner = (
        [a for a, digits in enumerate(image.view.axes) if {d.axis for d in digits} == {channel}]
        if image
        else []
    )
    heads = [a for a in paired if a in inner] or [a for a in paired if a]
    groups = [
        a for a in free if (a in (*inner, *sharing) or a - 1 in heads) and isinstance(shape[a], int)
    ]
    if _size(product.inputs[side], [a for a in free if a not in groups]) == 1:
        groups = []  # As tokens, they share each pass over the keys.
    return [
        [a for a in paired if a not in heads],
        heads,
        groups,
        [a for a in free if a not in groups],
    ]


def _grouped(x: Value, *groups: Sequence[int]) -> Value:
    """With one axis for each group of its axes."""
    shape = tuple(_size(x, axes) for axes in groups)
    return x.transposed([axis for axes in groups for axis in axes]).reshaped(shape)


def _stored(x: Value, dtype: Any) -> tuple[Heads, Node]:
    """From examples, tokens, heads and width, in the order that it is nearest to."""
    examples, tokens, heads, width = x.shape
    if x.is_blocked and width % LANES == 0:
        y = x.reshaped((examples, tokens, heads * width))
        order, node = Order.BLOCKED, y.stored(LAYOUTS[1], "attention reads heads side by side")
    else:
        y = x.transposed([0, 2, 1, 3])
        is_by_head = merged(y.view.digits) == merged(View.identity(y.source.shape).digits)
        order = Order.BY_HEAD if is_by_head and not x.is_blocked else Order.BY_TOKEN
        node = (y if order == Order.BY_HEAD else x).stored(ROW_MAJOR, "attention reads whole heads")
    return Heads(order, tokens, heads, width), converted(node, dtype)


def _unrepeated(k: Value, v: Value) -> tuple[Value, Value]:
    """`jnp.repeat` gives consecutive heads the same keys and values."""
    ends = {x.view.axes[2][-1:] for x in (k, v)}
    if len(ends) > 1 or not (end := ends.pop()) or end[0].axis is not None:
        return k, v
    first, second = (
        x.viewed(View((*x.view.axes[:2], x.view.axes[2][:-1], x.view.axes[3]))) for x in (k, v)
    )
    return first, second


def _viewing(x: Value, view: View) -> Value:
    """That view of it."""
    order = view.source_order()
    split = x.reshaped(tuple(view.digits[index].size for index in order))
    return split.transposed(np.argsort(order).tolist()).reshaped(view.shape)


@rule("attention")
def _attention(node: Node, *operands: Operand) -> Value:
    first, side, *_, steps = formula = node.params["formula"]
    (summed, paired), rank = first.params["dimension_numbers"], len(first.shape)
    q, k, v = (Value.of(x).left_to_lax for x in operands[:3])
    rest = iter(operands[3:])
    given = [
        [Value(dense(next(rest)), x.view).unviewed(step.view, first.shape) for x in step.operands]
        for step in steps
    ]

    # Where the first product has each axis of the queries, and those of the keys.
    own, others = free_axes(first, side), free_axes(first, 1 - side)
    place = {a: i for i, a in enumerate(paired[side])}
    place |= {a: i for i, a in enumerate(own, len(place) + side * len(others))}
    s = [axis for axis in range(rank) if axis not in place.values()]
    matrices = [
        x.view
        for xs in given
        for x in xs
        if any(map(x.view.varies, s)) and any(x.view.varies(place[a]) for a in own)
    ]
    sharing = [a for a in own if matrices and not any(x.varies(place[a]) for x in matrices)]
    examples, heads, groups, tokens = roles = _roles(operands[0], first, side, sharing)
    n, h, g, t = ([place[a] for a in axes] for axes in roles)

    q = _grouped(q, examples, tokens, heads + groups, summed[side])
    k = _grouped(
        k,
        [paired[1 - side][i] for i in n],
        others,
        [paired[1 - side][i] for i in h],
        summed[1 - side],
    )
    v, widths, result = _values(v, formula, t + g)
    k, v = _unrepeated(k, _grouped(v, n, s, h, [rank, *t, *g]))
    dtype = np.dtype(jnp.result_type(*(x.dtype for x in (node, *node.inputs[:3]))))
    (q_heads, k_heads, v_heads), inputs = zip(*(_stored(x, dtype) for x in (q, k, v)))

    ops, nodes = [], list(inputs)
    for step, sides in zip(steps, given):
        found = [_score_operand(_grouped(x, n, h + g, t, s)) for x in sides]
        ops.append(ScoreOp(step.name, tuple(map(_slot_of, found)), step.fill))
        nodes += found
    stays_blocked = q_heads.order == Order.BLOCKED and v_heads.width % LANES == 0
    order = q_heads.order if stays_blocked or q_heads.order else Order.BY_TOKEN
    op = Attention(
        q_heads, k_heads, v_heads, q_heads._replace(order=order, width=v_heads.width), tuple(ops)
    )

    y = _result(op, nodes, q.shape[0], node.dtype)
    axes = [*n, *t, *h, *g, *s, rank]
    sizes = [widths if a == rank else 1 if a in s else first.shape[a] for a in axes]
    return _viewing(y.reshaped(tuple(sizes)).transposed(np.argsort(axes).tolist()), result)


def _values(v: Value, formula: Formula, queries: Sequence[int]) -> tuple[Value, int, View]:
    """They with the axes of the first product, and then their width; that width; and the result
    as a view of an array with those axes."""
    first, _, second, side, view, _ = formula
    summed, paired = second.params["dimension_numbers"]
    own, rank = free_axes(second, 1 - side), len(first.shape)
    width = _size(v, own)
    widths: Any = View((merged([Digit(rank, 1, width)]),)).reshaped(tuple(v.shape[a] for a in own))
    shared, keys, rows = (
        [view.axes[a] for a in axes]
        for axes in (paired[side], summed[side], free_axes(second, side))
    )
    shape = *(1 if axis in queries else size for axis, size in enumerate(first.shape)), width
    v = v.transposed([*paired[1 - side], *summed[1 - side], *own])
    free = [*widths.axes, *rows] if side else [*rows, *widths.axes]
    return v.unviewed(View((*shared, *keys, *widths.axes)), shape), width, View((*shared, *free))


def _score_operand(x: Value) -> Node:
    shape = tuple(size if x.view.varies(axis) else 1 for axis, size in enumerate(x.shape))
    return x.viewed(x.view.fitted(shape)).by_lax()


def _slot_of(x: Node) -> Slot:
    by_example = x.shape[0] != 1
    held = Held.WIDE if jnp.issubdtype(x.dtype, jnp.floating) else np.dtype(x.dtype)
    return Slot(x.shape[by_example:], by_example, held=held)


def _result(op: Attention, inputs: Sequence[Node], examples: Any, dtype: Any) -> Value:
    """With examples, tokens, heads and width."""

    def attend(*arrays: Any) -> jax.Array:
        return run((Stage(op),), *map(jnp.asarray, arrays))[0]

    y = op.y
    form: Shape | Any = (examples, *y.form.shape)
    if y.order == Order.BLOCKED:
        form = image_form((y.tokens,), y.heads * y.width, (examples,))
    result = Value.whole(converted(call(attend, inputs, form), dtype))
    return result.transposed([0, 2, 1, 3]) if y.order == Order.BY_HEAD else result
