"""Rules for equations that hold programs. Blocked arrays stay so on their way in and out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._rewrite.graph.facts import is_known
from jax_blocked._rewrite.graph.graph import Graph, Node, Stored
from jax_blocked._rewrite.graph.jaxprs import holds_layers
from jax_blocked._rewrite.values.value import Operand, Value, blocked, dense
from jax_blocked._rewrite.values.view import View
from jax_blocked._xla.jaxprs import count_unsliced, opened


class _Storage(NamedTuple):
    form: Form
    view: View


Storages = Sequence[_Storage | None]  # None for a dense array.


def _storages(values: Sequence[Operand]) -> list[_Storage | None]:
    return [_Storage(x.source.form, x.view) if x else None for x in map(blocked, values)]


def _stored_as(values: Sequence[Operand], storages: Storages, name: str) -> list[Node]:
    reason = f"{name} passes it in one layout" if name else "a result is dense"
    return [
        Value.of(x).unviewed(at.view, at.form.shape).stored(at.form.layout, reason)
        if at
        else dense(x, reason)
        for x, at in zip(values, storages, strict=True)
    ]


def _type(var: Any, storage: _Storage | None) -> Any:
    return Stored(storage.form, var.aval.dtype) if storage else var.aval


class _Results(list[Any]):
    """Those of a node that `function` replaces, stored in those ways."""

    def __init__(
        self, node: Node, function: Any, inputs: Sequence[Node], storages: Storages
    ) -> None:
        self.call = node.on(inputs).but(function=function)
        for index, (var, at) in enumerate(zip(node.equation.outvars, storages, strict=True)):
            result = self.call.result(index, _type(var, at))
            self.append(Value(result, at.view) if at else result)


class _Body(NamedTuple):
    """A jaxpr whose layouts have been chosen, but for those of its results."""

    inputs: list[Node]
    results: list[Operand]
    effects: list[Node]
    finish: Callable[..., list[Any]]

    def giving(self, storages: Storages, name: str) -> Callable[..., list[Any]]:
        outputs = _stored_as(self.results, storages, name)
        return lambda *arrays: self.finish(Graph(self.inputs, outputs, self.effects), *arrays)


class Bodies:
    """Lays out each jaxpr once for each way in which its operands are stored.

    A loop may try two ways, which would otherwise double the time at each level of nesting.
    """

    def __init__(self, lay_out: Callable[..., Any], finish: Callable[..., list[Any]]) -> None:
        self._lay_out, self._finish = lay_out, finish
        self._found: dict[Any, tuple[_Body, Any]] = {}

    def __call__(self, jaxpr: Any, storages: Storages, fixed: Sequence[Node] = ()) -> _Body:
        """The first operands are always `fixed`, so constants among those can be folded."""
        constants = {index: x for index, x in enumerate(fixed) if is_known(x)}
        identities = ((index, id(x.params["value"])) for index, x in constants.items())
        key = id(jaxpr), *storages, *identities
        if key not in self._found:
            inputs = [
                Node("input", [], _type(*each)) for each in zip(opened(jaxpr).invars, storages)
            ]
            operands = [
                constants.get(index) or (Value(x, at.view) if at else x)
                for index, (x, at) in enumerate(zip(inputs, storages, strict=True))
            ]
            results, effects = self._lay_out(jaxpr, operands, self)
            body = _Body(inputs, results, effects, self._finish)
            self._found[key] = body, (jaxpr, constants)  # So that the ids stay theirs.
        return self._found[key][0]

    def whole(self, jaxpr: Any, constants: Sequence[Any]) -> Callable[..., list[Any]]:
        """A function of dense arrays."""
        invars, outvars = opened(jaxpr).invars, opened(jaxpr).outvars
        fixed = [
            Node("input" if x is None else "constant", [], var.aval, {"value": x})
            for var, x in zip(invars, constants)
        ]
        return self(jaxpr, [None] * len(invars), fixed).giving([None] * len(outvars), "")

    def rule(self, node: Node, *operands: Operand) -> _Results | None:
        applies = node.name in _RULES and (any(map(blocked, operands)) or holds_layers(node))
        return _RULES[node.name](self, node, *operands) if applies else None


def _entering(node: Node, operands: Sequence[Operand]) -> tuple[list[Node], list[_Storage | None]]:
    storages = _storages(operands)
    return _stored_as(operands, storages, node.name), storages


def _remat(bodies: Bodies, node: Node, *operands: Operand) -> _Results | None:
    if node.params["differentiated"]:
        return None
    inputs, storages = _entering(node, operands)
    body = bodies(node.params["jaxpr"], storages)
    results = _storages(body.results)
    options = {name: node.params[name] for name in ("prevent_cse", "policy")}
    function = jax.checkpoint(body.giving(results, node.name), **options)
    return _Results(node, function, inputs, results)


def _cond(bodies: Bodies, node: Node, index: Operand, *operands: Operand) -> _Results | None:
    if node.params.get("branches_platforms"):
        return None
    inputs, storages = _entering(node, operands)
    found = [bodies(jaxpr, storages, inputs) for jaxpr in node.params["branches"]]
    columns = zip(*(_storages(body.results) for body in found))
    results = [next(filter(None, column), None) for column in columns]
    branches = [body.giving(results, node.name) for body in found]

    def switch(index: Any, *arrays: Any) -> Any:
        return lax.switch(index, [functools.partial(branch, *arrays) for branch in branches])

    return _Results(node, switch, [dense(index), *inputs], results)


def _carrying(
    bodies: Bodies, node: Node, jaxpr: Any, fixed: Sequence[Operand], carry: Sequence[Operand]
) -> tuple[Callable[..., list[Any]], list[Node], Storages]:
    """The body, its fixed operands and first carry, and its results' storages. Stacks are dense."""
    inputs, first = _entering(node, fixed)
    slices = [None] * (len(opened(jaxpr).invars) - len(fixed) - len(carry))
    tried = bodies(jaxpr, [*first, *_storages(carry), *slices], inputs).results
    storages = _storages(tried[: len(carry)])
    results = [*storages, *[None] * (len(tried) - len(carry))]
    step = bodies(jaxpr, [*first, *storages, *slices], inputs).giving(results, node.name)
    return step, inputs + _stored_as(carry, storages, node.name), results


def _scan(bodies: Bodies, node: Node, *operands: Operand) -> _Results:
    body, equation = opened(node.params["jaxpr"]), node.equation
    carried = count_unsliced(equation.outvars, body.outvars)  # JAX's versions count differently.
    whole = count_unsliced(equation.invars, body.invars)
    fixed = whole - carried
    step, inputs, results = _carrying(
        bodies, node, node.params["jaxpr"], operands[:fixed], operands[fixed:whole]
    )

    def scan(*arrays: Any) -> list[Any]:
        def scanned(carry: Any, slices: Any) -> Any:
            ys = step(*arrays[:fixed], *carry, *slices)
            return tuple(ys[:carried]), ys[carried:]

        names = ["reverse", "unroll"] + ["length"] * (len(arrays) == whole)  # It must be a number.
        options = {name: node.params[name] for name in names}
        carry, stacks = lax.scan(scanned, arrays[fixed:whole], arrays[whole:], **options)
        return [*carry, *stacks]

    return _Results(
        node, scan, inputs + [dense(x, "scan slices it") for x in operands[whole:]], results
    )


def _while(bodies: Bodies, node: Node, *operands: Operand) -> _Results | None:
    params = node.params
    if opened(params["cond_jaxpr"]).outvars[0].aval.shape != ():  # It has been mapped.
        return None
    tests, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    step, inputs, results = _carrying(
        bodies, node, params["body_jaxpr"], operands[tests:fixed], operands[fixed:]
    )
    tested, storages = _entering(node, operands[:tests])
    goes_on = bodies(params["cond_jaxpr"], [*storages, *results], tested).giving([None], node.name)

    def loop(*arrays: Any) -> Any:
        return lax.while_loop(
            lambda carry: goes_on(*arrays[:tests], *carry)[0],
            lambda carry: tuple(step(*arrays[tests:fixed], *carry)),
            arrays[fixed:],
        )

    return _Results(node, loop, tested + inputs, results)


def _custom_jvp(bodies: Bodies, node: Node, *operands: Operand) -> _Results | None:
    """Its rule is made for the dense shapes, so the new one rewrites that rule's program."""
    avals = [var.aval for var in (*node.equation.invars, *node.equation.outvars)]
    is_inexact, count = all(jnp.issubdtype(a.dtype, jnp.inexact) for a in avals), len(operands)
    if node.params["symbolic_zeros"] or not is_inexact:
        return None
    inputs, storages = _entering(node, operands)
    body = bodies(node.params["call_jaxpr"], storages)
    results = _storages(body.results)

    def derivative(*both: Any) -> Any:
        return jax.jvp(lambda *primals: list(node.function(*primals)), both[:count], both[count:])

    def rule(primals: Any, tangents: Any) -> Any:
        jaxpr = jax.make_jaxpr(derivative)(*avals[:count] * 2)
        both = bodies(jaxpr, storages * 2).giving(results * 2, node.name)(*primals, *tangents)
        return both[: len(results)], both[len(results) :]

    function = jax.custom_jvp(body.giving(results, node.name))
    function.defjvp(rule)
    return _Results(node, function, inputs, results)


def _shard_map(bodies: Bodies, node: Node, *operands: Operand) -> _Results:
    params, results = node.params, [None] * len(node.params["out_specs"])

    def body(*arrays: Any) -> Any:  # Recognizing traces, which needs the mesh's settings.
        return tuple(
            bodies(params["jaxpr"], [None] * len(arrays)).giving(results, node.name)(*arrays)
        )

    options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    mapped = jax.shard_map(body, axis_names=params["newly_manual_axes"], **options)
    return _Results(node, mapped, [dense(x, "shard_map splits it") for x in operands], results)


_RULES: dict[str, Callable[..., _Results | None]] = {
    "remat2": _remat,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "custom_jvp_call": _custom_jvp,
    "shard_map": _shard_map,
}
