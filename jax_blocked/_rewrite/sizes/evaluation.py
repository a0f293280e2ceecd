"""Evaluates a jaxpr with run-time dimensions on buffers that have room for any size.

What is absent may hold anything, and so may its cotangent. Elementwise work keeps that where it
is. Every other operation has its operands and its results cleared, which covers both directions.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.errors import ShapeError
from jax_blocked._layout.form import Form
from jax_blocked._layout.indexing import Range
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._moves.movement import has_whole_bytes
from jax_blocked._moves.slice import plan_slice
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.jaxprs import graph_of
from jax_blocked._rewrite.sizes.indices import fitted, positions, refilled, regrouped
from jax_blocked._xla.blocking import zero_unless
from jax_blocked._xla.jaxprs import equations, source_line, users_line
from jax_blocked._xla.sharding import result_aval, vary_together
from jax_blocked._xla.symbols import Formula, formula_of, has_run_time, is_run_time, room_for, span

_POLES = "div", "log", "rsqrt", "sqrt"  # At a last operand of 0, or their derivatives.
# A rule takes the node, the evaluation and the operands. For several results it gives a list.
RULES: dict[str, Callable[..., Any]] = {}
# These have run-time sizes or not, and are evaluated as if they had.
ALWAYS = {"jax_blocked_custom_call", "jax_blocked_long_call", "pvary"}


class Way(enum.Enum):
    """How a buffer holds an array."""

    CLEARED = enum.auto()  # Padded, with zeros in all that is absent, and in its cotangent.
    PADDED = enum.auto()  # At the start of each axis.
    COMPACT = enum.auto()  # Row-major at its own size, in the first elements. Kernels take this.
    UNIFORM = enum.auto()  # As the one value of all its elements.


@dataclasses.dataclass(frozen=True, eq=False)
class Sized:
    """An array whose shape has a run-time dimension, in each way that has been needed."""

    shape: Shape
    held: dict[Way, jax.Array]

    @property
    def dtype(self) -> Any:
        return self.any.dtype

    @property
    def any(self) -> jax.Array:
        return next(iter(self.held.values()))

    @property
    def is_compact(self) -> bool:
        """Whether any other way would take a copy."""
        return self.held.keys() == {Way.COMPACT} and not is_linear(self.shape)


def is_linear(shape: Shape) -> bool:
    """Whether it is the same padded and compact."""
    return not has_run_time([dim for dim in shape if dim != 1][1:])


def holding(way: Way, data: Any, shape: Shape) -> Any:
    return Sized(tuple(shape), {way: data}) if has_run_time(shape) else data


def type_of(x: Any) -> Any:
    if not isinstance(x, Sized):
        return jax.typeof(x)
    aval = jax.typeof(x.any)
    return result_aval(aval, x.shape, len(x.shape) * (aval.ndim == len(x.shape)))


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def result_shapes(node: Node) -> list[Shape]:
    return [var.aval.shape for var in node.equation.outvars]


def bound(node: Node, *operands: Any, **changes: Any) -> Any:
    """Its primitive on these operands, with some parameters changed."""
    primitive = node.equation.primitive
    return primitive.bind(*vary_together(operands), **node.params | changes)


def refuse(node: Node, problem: str) -> NoReturn:
    shapes = " and ".join(str(x.shape) for x in node.inputs if has_run_time(x.shape))
    line = source_line(node.origin) or users_line()
    raise ShapeError(f"apply: {node.name}{' of ' * bool(shapes)}{shapes}, at {line}, {problem}")


def dims_in(equation: Any) -> list[Dim]:
    """The run-time dimensions of its own variables and parameters."""
    variables = *equation.invars, *equation.outvars
    found = [getattr(var.aval, "shape", ()) for var in variables], list(equation.params.values())
    return list(filter(is_run_time, jax.tree.leaves(found, is_leaf=lambda x: type(x) is dict)))


def reduced_dims(node: Node) -> list[Dim]:
    """Those that it reduces along, and that may be 0."""
    axes = node.params["axes"] if node.name in ("reduce_sum", "reduce_max", "reduce_min") else ()
    dims = [node.inputs[0].shape[axis] for axis in axes]
    if node.name.startswith("reduce_window"):
        dims = list(node.params["window_dimensions"])
    return [dim for dim in dims if is_run_time(dim) and span(dim).min == 0]


def is_sized(node: Node) -> bool:
    inner = equations(node.equation) if node.equation else ()
    return any(dims_in(each) or each.primitive.name in ALWAYS for each in inner)


class Evaluation:
    def __init__(self, sizes: jax.Array, *, native: bool, is_finite: bool = False) -> None:
        self.sizes = sizes
        self.native = native  # Whether arrays should be moved by our kernels.
        self.is_finite = is_finite  # Whether means and extremes of nothing should be so.
        self._known: dict[Formula, Any] = {}

    def size(self, dim: Dim) -> Any:
        return formula_of(dim).value(self.sizes, jnp, self._known) if is_run_time(dim) else int(dim)

    def run(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        graph = graph_of(jaxpr)
        values = dict(zip(graph.inputs, operands, strict=True))
        empty: dict[Node, Any] = {}  # Whether a reduction that it follows from had nothing.
        for node in graph.nodes:
            if node.name == "constant":
                values[node] = node.params["value"]
            elif node not in values:
                with node.located():
                    given = [values[x] for x in node.inputs]
                    given = self._kept_finite(node, given, empty) if self.is_finite else given
                    values[node] = self._result(node, given)
        return [values[node] for node in graph.outputs]

    def call(self, function: Callable[..., Any], *operands: Any) -> list[Any]:
        """The leaves of what `function` gives, which sees their run-time shapes."""
        return self.run(jax.make_jaxpr(function)(*map(type_of, operands)), operands)

    def _kept_finite(self, node: Node, operands: list[Any], empty: dict[Node, Any]) -> list[Any]:
        """After a reduction of nothing, it gets 1 for a 0 at which it has a pole."""
        flags = {id(empty[x]): empty[x] for x in node.inputs if x in empty}
        own = [self.size(dim) == 0 for dim in reduced_dims(node)]
        if flags or own:
            empty[node] = functools.reduce(jnp.logical_or, [*flags.values(), *own])
        if (
            node not in empty
            or node.name not in _POLES
            or not jnp.issubdtype(node.dtype, jnp.floating)
        ):
            return operands
        *others, x = operands
        if isinstance(x, Sized) or node.inputs[-1].name == "constant":
            return operands
        return [*others, jnp.where(empty[node] & (x == 0), jnp.ones_like(x), x)]

    def _result(self, node: Node, operands: list[Any]) -> Any:
        if not is_sized(node):
            return node.function(*(vary_together(operands) if node.name in RULES else operands))
        if (found := RULES.get("move" if "move" in node.params else node.name)) is None:
            refuse(node, "has no rule for run-time sizes. Use it outside, on .to_dense().")
        return found(node, self, *operands)

    def present(self, shape: Shape) -> jax.Array:
        """It broadcasts to a padded array."""
        masks = (
            positions(room, axis, len(shape)) < self.size(dim)
            for axis, (dim, room) in enumerate(zip(shape, room_for(shape)))
            if is_run_time(dim)
        )
        return functools.reduce(jnp.logical_and, masks, jnp.ones((1,) * len(shape), bool))

    def result(self, data: jax.Array, shape: Shape) -> Any:
        """From a buffer that is padded to any extents."""
        data = fitted(data, room_for(shape))
        if not has_run_time(shape):
            return data
        return Sized(shape, {Way.CLEARED: zero_unless(self.present(shape), data)})

    def padded(self, x: Any) -> jax.Array:
        if isinstance(x, Sized) and Way.PADDED in x.held:
            return x.held[Way.PADDED]
        if isinstance(x, Sized) and x.held.keys() == {Way.COMPACT} and is_linear(x.shape):
            return x.any
        return self.cleared(x)

    def cleared(self, x: Any) -> jax.Array:
        if not isinstance(x, Sized):
            return x
        if Way.CLEARED not in x.held:
            room = room_for(x.shape)
            if x.is_compact and self.moves(x):
                [x.held[Way.CLEARED]] = self.call(functools.partial(_copied, room), x)
                return x.held[Way.CLEARED]
            if x.is_compact:
                data = regrouped(x.any.ravel(), 0, [(x.any.size,) * 2], self.axes(x.shape))
                # What is absent has been taken from anywhere, but its cotangent is cleared first.
                data = data.reshape(room)
            elif Way.UNIFORM in x.held:
                data = jnp.broadcast_to(x.held[Way.UNIFORM], room)
            else:
                data = self.padded(x)
            x.held[Way.CLEARED] = zero_unless(self.present(x.shape), data)
        return x.held[Way.CLEARED]

    def compact(self, x: Any) -> jax.Array:
        if not isinstance(x, Sized):
            return x
        if Way.COMPACT not in x.held:
            room = room_for(x.shape)
            if is_linear(x.shape):
                return self.padded(x)
            if self.moves(x) and Way.UNIFORM not in x.held:
                [y] = self.call(functools.partial(_copied, x.shape), self.padded(x))
                x.held[Way.COMPACT] = y.any
                return y.any
            flat = (math.prod(x.shape),)
            data = x.held.get(Way.UNIFORM)
            if data is None:
                whole = [(math.prod(room),) * 2]
                data = regrouped(self.padded(x).ravel(), 0, self.axes(x.shape), whole)
            index = lax.iota(jnp.int32, math.prod(room))
            x.held[Way.COMPACT] = refilled(zero_unless(index < self.size(*flat), data), room)
        return x.held[Way.COMPACT]

    def held(self, x: Any, way: Way) -> jax.Array:
        return self.compact(x) if way is Way.COMPACT else self.padded(x)

    def filled(self, x: Any, fill: Any) -> jax.Array:
        if not isinstance(x, Sized):
            return x
        return jnp.where(self.present(x.shape), self.padded(x), jnp.asarray(fill, x.dtype))

    def moves(self, x: Sized) -> bool:
        return self.native and has_whole_bytes(x.dtype)

    def axes(self, shape: Shape) -> list[tuple[Any, int]]:
        return list(zip(map(self.size, shape), room_for(shape)))


def _copied(shape: Shape, x: jax.Array) -> jax.Array:
    """From an array of run-time size to its room, or back."""
    ranges = tuple(map(Range, shape if has_run_time(shape) else x.shape))
    return plan_slice(Form(ROW_MAJOR, x.shape), Form(ROW_MAJOR, shape), ranges)(x)[0]
