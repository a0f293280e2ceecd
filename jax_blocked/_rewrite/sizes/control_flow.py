"""Rules for equations that hold programs. Each passes the sizes on to its own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.operation import varying
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.sizes.evaluation import (
    Evaluation,
    Sized,
    Way,
    holding,
    refuse,
    result_shapes,
    rule,
    type_of,
)
from jax_blocked._rewrite.sizes.indices import positions
from jax_blocked._xla.jaxprs import count_unsliced, opened
from jax_blocked._xla.primitive import chosen, substituted
from jax_blocked._xla.symbols import is_run_time, room_for


class _Boundary:
    """Arrays pass into and out of a program in one way."""

    def __init__(self, at: Evaluation, operands: Sequence[Any]) -> None:
        is_compact = any(isinstance(x, Sized) and x.is_compact for x in operands)
        self._way = Way.COMPACT if is_compact else Way.PADDED
        self.inside = functools.partial(Evaluation, native=at.native, is_finite=at.is_finite)
        self.arrays = self.leaving(at, operands)

    def leaving(self, at: Evaluation, values: Sequence[Any]) -> list[Any]:
        return [at.held(x, self._way) for x in values]

    def entering(self, arrays: Sequence[Any], shapes: Sequence[Shape]) -> list[Any]:
        return [holding(self._way, x, shape) for x, shape in zip(arrays, shapes)]

    def function(self, jaxpr: Any) -> Callable[..., list[Any]]:
        """Of the sizes and the buffers."""

        def run(sizes: jax.Array, *arrays: Any) -> list[Any]:
            at = self.inside(sizes)
            return self.leaving(at, at.run(jaxpr, self.entering(arrays, _shapes_of(jaxpr))))

        return run


def _shapes_of(jaxpr: Any) -> list[Shape]:
    return [var.aval.shape for var in opened(jaxpr).invars]


@rule("jit")
def _jit(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    return at.run(node.params["jaxpr"], operands)


@rule("remat2")
def _remat(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    boundary, keeps = _Boundary(at, operands), node.params["prevent_cse"]
    function = jax.checkpoint(
        boundary.function(node.params["jaxpr"]),
        prevent_cse=any(jax.tree.leaves(keeps)),
        policy=node.params["policy"],
    )
    return boundary.entering(function(at.sizes, *boundary.arrays), result_shapes(node))


@rule("cond")
def _cond(node: Node, at: Evaluation, index: Any, *operands: Any) -> list[Any]:
    boundary = _Boundary(at, operands)
    branches = [
        functools.partial(boundary.function(jaxpr), at.sizes, *boundary.arrays)
        for jaxpr in node.params["branches"]
    ]
    if platforms := node.params.get("branches_platforms"):
        by_name = {
            name: f for names, f in zip(platforms, branches) for name in names or ["default"]
        }
        return boundary.entering(lax.platform_dependent(**by_name), result_shapes(node))
    return boundary.entering(lax.switch(index, branches), result_shapes(node))


@rule("while")
def _while(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    boundary, params = _Boundary(at, operands), node.params
    tests, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    goes_on, step = (boundary.function(params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    found = lax.while_loop(
        lambda carry: goes_on(at.sizes, *boundary.arrays[:tests], *carry)[0].any(),
        lambda carry: step(at.sizes, *boundary.arrays[tests:fixed], *carry),
        boundary.arrays[fixed:],
    )
    if opened(params["cond_jaxpr"]).outvars[0].aval.shape != ():
        refuse(node, "has no rule under vmap, where its examples may end apart.")
    return boundary.entering(found, result_shapes(node))


@rule("scan")
def _scan(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    jaxpr, length, reverse = (node.params[name] for name in ("jaxpr", "length", "reverse"))
    carried = count_unsliced(node.equation.outvars, opened(jaxpr).outvars)
    whole = count_unsliced(node.equation.invars, opened(jaxpr).invars)
    boundary, shapes = _Boundary(at, operands[:whole]), _shapes_of(jaxpr)
    fixed, first = boundary.arrays[: whole - carried], boundary.arrays[whole - carried :]
    stacks, count = [at.cleared(x) for x in operands[whole:]], at.size(length)
    [room] = room_for([length])

    def step(carry: Any, slices: Any) -> Any:
        inner = boundary.inside(at.sizes)
        given = boundary.entering([*fixed, *carry], shapes)
        given += map(functools.partial(holding, Way.PADDED), slices, shapes[whole:])
        found = inner.run(jaxpr, given)
        return boundary.leaving(inner, found[:carried]), list(map(inner.padded, found[carried:]))

    def masked_step(carry: Any, slices: Any) -> Any:
        """An absent step repeats the first, so its derivative is finite where that one's is."""
        is_present, *slices = slices
        choose = functools.partial(jax.tree.map, functools.partial(jnp.where, is_present))
        new, ys = step(choose(carry, first), choose(slices, earliest))
        return choose(new, carry), ys

    options = {"length": room, "reverse": reverse, "unroll": node.params["unroll"]}
    if is_run_time(length):
        earliest = [x[jnp.maximum(count - 1, 0) if reverse else 0] for x in stacks]
        # If there is none, ones are less often a pole than zeros.
        earliest = [
            jnp.where(count > 0, x, 1).astype(x.dtype) if _is_inexact(x) else x for x in earliest
        ]
        carry, ys = lax.scan(
            masked_step, first, [positions(room, 0, 1) < count, *stacks], **options
        )
    else:
        carry, ys = lax.scan(step, first, stacks, **options)
    results = result_shapes(node)
    return [*boundary.entering(carry, results), *map(at.result, ys, results[carried:])]


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _differentiable(node: Node) -> tuple[list[bool], list[bool]]:
    """Which operands and results a caller's rule is for."""
    closed = node.params.get("num_consts", 0)
    operands = [index >= closed and _is_inexact(x) for index, x in enumerate(node.inputs)]
    return operands, [_is_inexact(var.aval) for var in node.equation.outvars]


@rule("custom_jvp_call")
def _custom_jvp(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    """Its rule is made for the run-time shapes, so the new one evaluates that rule's program."""
    boundary, avals = _Boundary(at, operands), list(map(type_of, operands))
    moving, changing = _differentiable(node)

    def derivative(primals: Any, tangents: Any) -> Any:
        function = varying(node.function, primals, moving)
        results, changes = jax.jvp(function, chosen(primals, moving), tuple(tangents))
        return results, chosen(changes, changing)

    function = jax.custom_jvp(boundary.function(node.params["call_jaxpr"]))

    @function.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        jaxpr = jax.make_jaxpr(derivative)(avals, chosen(avals, moving))
        both = boundary.function(jaxpr)(*primals, *chosen(tangents[1:], moving))
        results = both[: len(changing)]
        zeros = [jax.custom_derivatives.zero_from_primal(y) for y in results]
        return results, substituted(zeros, changing, both[len(changing) :])

    return boundary.entering(function(at.sizes, *boundary.arrays), result_shapes(node))


@rule("custom_vjp_call")
def _custom_vjp(node: Node, at: Evaluation, *operands: Any) -> list[Any]:
    boundary, avals = _Boundary(at, operands), list(map(type_of, operands))
    moving, changing = _differentiable(node)

    def differentiated(primals: Any) -> Any:
        def function(*xs: Any) -> Any:
            results = varying(node.function, primals, moving)(*xs)
            return chosen(results, changing), results

        return jax.vjp(function, *chosen(primals, moving), has_aux=True)

    def forward(*arrays: Any) -> Any:
        jaxpr = jax.make_jaxpr(lambda primals: differentiated(primals)[2])(avals)
        return boundary.function(jaxpr)(*arrays), arrays

    def backward(arrays: Any, cotangents: Any) -> Any:
        types = chosen([var.aval for var in node.equation.outvars], changing)
        jaxpr = jax.make_jaxpr(lambda primals, dys: differentiated(primals)[1](dys))(avals, types)
        found = boundary.function(jaxpr)(*arrays, *chosen(cotangents, changing))
        return None, *substituted([None] * len(moving), moving, found)

    function = jax.custom_vjp(boundary.function(node.params["call_jaxpr"]))
    function.defvjp(forward, backward)
    return boundary.entering(function(at.sizes, *boundary.arrays), result_shapes(node))
