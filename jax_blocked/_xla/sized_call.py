"""Runs a custom call whose shapes and attributes depend on run-time sizes, once for each example.

An example's elements fill the start of its buffer, as those of an array of its own size would.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._xla.custom_call import custom_call
from jax_blocked._xla.dispatch import of_long_call
from jax_blocked._xla.primitive import Arrays, Site, define_primitive
from jax_blocked._xla.symbols import OPERATORS, Formula, formula_of, is_run_time, room_for

_FIRST_STEP = -(2**62)  # A number from here down stands for the value of a step.


def sized_call(
    sizes: jax.Array,
    operands: Arrays,
    shapes: Sequence[Shape],
    padded: Sequence[bool],
    *,
    target: str,
    results: Any,
    attributes: Any,
    **_: Any,
) -> Arrays:
    """Takes the parameters of `custom_call`'s primitive. `shapes` are those of its operands.

    One that is `padded` has its elements at the start of each axis, and the call copies them.
    """
    steps: dict[Formula, tuple[int, ...]] = {}
    places: dict[Formula, int] = {}

    def place(formula: Formula) -> int:
        if formula not in places:
            parts = (place(x) if isinstance(x, Formula) else x for x in formula.operands)
            steps[formula] = (OPERATORS.index(formula.operator), *parts, 0)[:3]
            places[formula] = len(places)
        return places[formula]

    def encoded(value: Dim | Shape) -> Any:
        if isinstance(value, tuple):
            return tuple(map(encoded, value))
        return _FIRST_STEP - place(formula_of(value)) if is_run_time(value) else value

    own = {name: encoded(value) for name, value in attributes if name != "version"}
    every = *shapes, *(shape for shape, _ in results)
    own["shapes"] = tuple(n for shape in every for n in (len(shape), *encoded(shape)))
    rooms = (x.shape * flag for x, flag in zip(operands, padded))
    own["rooms"] = tuple(n for room in rooms for n in (len(room), *room))
    own["steps"] = tuple(n for step in steps.values() for n in step)
    found = _call_p.bind(
        sizes,
        *(x.ravel() for x in operands),
        results=tuple((math.prod(room_for(shape)), dtype) for shape, dtype in results),
        attributes=(("call", tuple(target.encode())), *own.items()),
        portable=False,
    )
    return [y.reshape(room_for(shape)) for y, (shape, _) in zip(found, results)]


def _batch_shape(operands: Sequence[Any]) -> Shape:
    return jnp.broadcast_shapes(*(x.shape[:-1] for x in operands))


def _abstract_eval(avals: Sequence[Any], *, results: Any, attributes: Any) -> list[Any]:
    return [jax.core.ShapedArray((*_batch_shape(avals), n), dtype) for n, dtype in results]


def _batch(_: Any, operands: Arrays, axes: Any, **params: Any) -> tuple[Arrays, int | None]:
    if all(axis is None for axis in axes):
        return _call_p.bind(*operands, **params), None
    leading = (x[None] if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(operands, axes))
    return _call_p.bind(*leading, **params), 0


def _lower(site: Site, operands: Arrays, *, results: Any, attributes: Any) -> Arrays:
    batch = grouped = _batch_shape(operands)
    # XLA partitions a call only along an axis that all its buffers have.
    is_split = site.devices > 1 and bool(batch) and isinstance(batch[0], int)
    if is_split:
        groups = math.gcd(batch[0], site.devices)
        grouped = groups, batch[0] // groups, *batch[1:]
        operands = [
            jnp.broadcast_to(x, (groups, *x.shape))
            if len(x) == 1
            else x.reshape(*grouped[:2], *x.shape[1:])
            for x in operands
        ]
    if site.devices == 1:
        operands = [of_long_call(operands[0]), *operands[1:]]
    found = custom_call(
        "jax_blocked_sized_v1",
        operands,
        [jax.ShapeDtypeStruct((*grouped, n), dtype) for n, dtype in results],
        batch_ndim=int(is_split),
        **dict(attributes),
    )
    return [y.reshape(*batch, y.shape[-1]) for y in found]


_call_p = define_primitive(
    "jax_blocked_sized_call", abstract_eval=_abstract_eval, lower=_lower, batch=_batch
)
