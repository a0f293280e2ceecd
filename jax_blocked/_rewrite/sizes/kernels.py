"""Our own primitives on compact arrays, where each example is a problem of its own fixed size.

One primitive wraps them all. Its every rule is the wrapped one's, traced at the run-time shapes
and then evaluated.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad

from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.padding import ClearPadding, clear_padding
from jax_blocked._nn.operation import Flags, varying
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.sizes.evaluation import (
    Evaluation,
    Sized,
    Way,
    holding,
    is_linear,
    result_shapes,
    rule,
)
from jax_blocked._xla.blocking import zero_padding
from jax_blocked._xla.primitive import (
    LOWERINGS,
    Arrays,
    Site,
    chosen,
    define_primitive,
    substituted,
)
from jax_blocked._xla.sharding import align, result_aval
from jax_blocked._xla.sized_call import sized_call
from jax_blocked._xla.symbols import has_run_time, room_for


@dataclasses.dataclass(frozen=True)
class Inner:
    """An equation of one example."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    shapes: tuple[Shape, ...]
    ways: tuple[Way, ...]
    results: tuple[tuple[Shape, Any], ...]

    @property
    def given(self) -> tuple[tuple[Shape, Way], ...]:
        return tuple(zip(self.shapes, self.ways))

    def __call__(self, *operands: Any) -> list[Any]:
        found = self.primitive.bind(*operands, **dict(self.params))
        return list(found) if self.primitive.multiple_results else [found]


# For each `vmap` around it, the outermost first, the operands that have its axis. The sizes are
# the first operand.
Levels = tuple[Flags, ...]


@rule("blocked_nn", "move")
def _ours(node: Node, at: Evaluation, *operands: Any) -> Any:
    if isinstance(move := node.params.get("move"), ClearPadding) and not move.source.bounded:
        return _cleared_blocks(node, at, move.source, *operands)
    results = tuple((var.aval.shape, var.aval.dtype) for var in node.equation.outvars)
    shapes, ways = tuple(x.shape for x in node.inputs), tuple(map(_way_of, operands))
    inner = Inner(node.equation.primitive, tuple(node.params.items()), shapes, ways, results)
    arrays = map(jnp.asarray, map(at.held, operands, ways))
    found = _bind(at.sizes, *arrays, inner=inner, levels=(), portable=node.params["portable"])
    values = [holding(Way.COMPACT, y, shape) for y, shape in zip(found, result_shapes(node))]
    return values[0] if node.aval else values


def _way_of(x: Any) -> Way:
    """A call compacts one example at a time, which needs no temporary for the batch."""
    is_padded = isinstance(x, Sized) and x.held.keys() <= {Way.PADDED, Way.CLEARED}
    return Way.PADDED if is_padded and not is_linear(x.shape) else Way.COMPACT


def _cleared_blocks(node: Node, at: Evaluation, form: Form, x: Any) -> Any:
    """It is XLA's work, which needs no kernel."""
    if not form.has_padding:
        return x
    if has_run_time([dim for dim, block in zip(form.shape, form.blocks) if block > 1]):
        return at.call(lambda data: zero_padding(data, form), x)[0]
    whole = Form(form.layout, room_for(form.shape))
    return holding(Way.PADDED, clear_padding(at.padded(x), whole), node.shape)


@rule("jax_blocked_custom_call")
def _custom_call(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    shapes, ways = [x.shape for x in node.inputs], list(map(_way_of, operands))
    arrays = list(map(jnp.asarray, map(at.held, operands, ways)))
    found = sized_call(at.sizes, arrays, shapes, [w is Way.PADDED for w in ways], **node.params)
    return [holding(Way.COMPACT, y, shape) for y, shape in zip(found, result_shapes(node))]


def _bind(*operands: jax.Array, levels: Levels, **params: Any) -> Arrays:
    """Only the outermost `vmap` stays sharded."""
    shared = list(map(int, levels[0])) if levels else [0] * len(operands)
    return sized_p.bind(
        *align(operands, min(len(levels), 1), shared=shared), levels=levels, **params
    )


def _evaluated(
    function: Callable[..., Any],
    given: Sequence[tuple[Shape, Way]],
    levels: Levels,
    native: bool,
    ways: Sequence[Way] = (),
) -> Callable[..., Arrays]:
    """As a function of the sizes and of buffers, under those `vmap`s. `ways` are the results'."""

    def run(sizes: jax.Array, *arrays: jax.Array) -> Arrays:
        at = Evaluation(sizes, native=native)
        found = at.call(
            function, *(holding(way, x, shape) for x, (shape, way) in zip(arrays, given))
        )
        return list(map(at.held, found, ways or itertools.repeat(Way.COMPACT)))

    for flags in reversed(levels):
        run = jax.vmap(run, tuple(0 if flag else None for flag in flags))
    return run


def _abstract_eval(avals: Sequence[Any], *, inner: Inner, levels: Levels) -> list[Any]:
    batch, depths = [], [0] * len(avals)
    for flags in levels:
        batch.append(avals[flags.index(True)].shape[depths[flags.index(True)]])
        depths = [depth + flag for depth, flag in zip(depths, flags)]
    like = avals[levels[0].index(True) if levels else 0]
    return [
        result_aval(like, (*batch, *room_for(shape)), min(len(batch), 1)).update(
            dtype=dtype, weak_type=False
        )
        for shape, dtype in inner.results
    ]


def _batch(
    _: Any, operands: Arrays, axes: Any, *, levels: Levels, **params: Any
) -> tuple[Arrays, int | None]:
    flags = tuple(axis is not None for axis in axes)
    if not any(flags):
        return _bind(*operands, levels=levels, **params), None
    leading = (x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes))
    return _bind(*leading, levels=(flags, *levels), **params), 0


def _jvp(
    primals: Arrays, tangents: Any, *, inner: Inner, levels: Levels, portable: bool
) -> tuple[Arrays, Any]:
    moving = [type(t) is not ad.Zero and t.dtype != jax.dtypes.float0 for t in tangents[1:]]
    changing = [any(moving) and jnp.issubdtype(dtype, jnp.inexact) for _, dtype in inner.results]

    def derivative(*both: Any) -> Any:
        operands = both[: len(moving)]
        function = varying(inner, operands, moving)
        results, changes = jax.jvp(function, chosen(operands, moving), both[len(moving) :])
        return results, chosen(changes, changing)

    given = inner.given + chosen(inner.given, moving)
    more = tuple(flags + chosen(flags[1:], moving) for flags in levels)
    both = _evaluated(derivative, given, more, not portable)(
        *primals, *chosen(tangents[1:], moving)
    )
    results = both[: len(changing)]
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    return results, substituted(zeros, changing, both[len(changing) :])


def _transpose(
    cotangents: Arrays, operands: Any, *, inner: Inner, levels: Levels, portable: bool
) -> list[Any]:
    linear = [ad.is_undefined_primal(x) for x in operands[1:]]
    known = [not flag for flag in linear]
    dtypes = [x.aval.dtype for x in chosen(operands[1:], linear)]

    def transposed(*given: Any) -> Any:
        function = varying(inner, substituted(linear, known, given), linear)
        like = jax.typeof(given[-1])
        avals = [
            result_aval(like, shape, 0).update(dtype=dtype)
            for shape, dtype in zip(chosen(inner.shapes, linear), dtypes)
        ]
        return jax.linear_transpose(function, *avals)(list(given[sum(known) :]))

    given = chosen(inner.given, known) + tuple((shape, Way.COMPACT) for shape, _ in inner.results)
    others = tuple(chosen(flags, [True, *known]) + (True,) * len(cotangents) for flags in levels)
    found = _evaluated(transposed, given, others, not portable, chosen(inner.ways, linear))(
        *chosen(operands, [True, *known]), *cotangents
    )
    # The examples that share an operand each give a part of its cotangent.
    places = chosen(range(1, len(operands)), linear)
    sums = [
        dx.sum([axis for axis, flags in enumerate(levels) if not flags[place]], dtype=dx.dtype)
        for dx, place in zip(found, places)
    ]
    return [None, *substituted([None] * len(linear), linear, sums)]


def _lower(site: Site, operands: Arrays, *, inner: Inner, levels: Levels) -> Arrays:
    params = {name: value for name, value in inner.params if name != "portable"}

    def lowered(*arrays: Any) -> Any:
        return LOWERINGS[inner.primitive](site._replace(devices=1), arrays, **params)

    return _evaluated(lowered, inner.given, levels, site.native)(*operands)


sized_p = define_primitive(
    "blocked_sized",
    abstract_eval=_abstract_eval,
    lower=_lower,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
