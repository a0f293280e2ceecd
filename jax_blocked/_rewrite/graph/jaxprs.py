"""Reads a jaxpr as a graph, with its `jit`s inlined."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jax_blocked._moves.movement import Movement
from jax_blocked._nn.primitive import stages_p
from jax_blocked._rewrite.graph.graph import OUR_NAMES, Graph, Node
from jax_blocked._xla.jaxprs import equations, is_plain_jit, opened

_JAX = os.path.dirname(jax.__file__) + os.sep


def graph_of(jaxpr: Any, operands: Sequence[Any] = ()) -> Graph:
    """Constant nodes among the first `operands` are what it reads in place of those inputs."""
    inputs = [Node("input", [], var.aval) for var in opened(jaxpr).invars]
    given = [
        x.but() if isinstance(x, Node) and x.name == "constant" else node
        for node, x in itertools.zip_longest(inputs, operands)
    ]
    reader = _Reader()
    outputs = reader.add(jaxpr, given, source_info_util.new_source_info())
    return Graph(inputs, outputs, reader.effects)


class _Reader:
    def __init__(self) -> None:
        self.effects: list[Node] = []
        self._numbers: dict[Any, Node] = {}

    def add(self, jaxpr: Any, operands: Sequence[Node], caller: Any) -> list[Node]:
        body = opened(jaxpr)
        known = dict(zip(body.invars, operands, strict=True))
        for var, value in itertools.zip_longest(body.constvars, getattr(jaxpr, "consts", ())):
            known[var] = Node("constant", [], var.aval, {"value": value})

        # JAX traces its own functions once for all their callers.
        is_jaxs = (body.debug_info.func_filename or "").startswith(_JAX)

        def read(atom: Any) -> Node:
            return self._literal(atom) if isinstance(atom, Literal) else known[atom]

        for equation in body.eqns:
            inputs, info = list(map(read, equation.invars)), equation.source_info
            origin = info.replace(
                traceback=caller.traceback if is_jaxs else None,
                name_stack=caller.name_stack + info.name_stack,
            )
            if is_plain_jit(equation):
                results = self.add(equation.params["jaxpr"], inputs, origin)
            elif equation.primitive.name in ("closed_call", "eval_jaxpr"):
                results = self.add(equation.params["call_jaxpr"], inputs, origin)
            else:
                results = self._add_equation(equation, inputs, origin)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, body.outvars))

    def _literal(self, literal: Any) -> Node:
        node = Node("constant", [], literal.aval, {"value": literal.val})
        if node.shape != ():
            return node
        return self._numbers.setdefault((literal.aval, np.asarray(literal.val).tobytes()), node)

    def _add_equation(self, equation: Any, inputs: list[Node], origin: Any) -> list[Node]:
        name, params = _classic(equation)
        name = f"the primitive {name}" if name in OUR_NAMES else name
        if name == "concatenate":  # `jnp.pad` joins empty edges.
            inputs = [x for x in inputs if 0 not in x.shape] or inputs
        if name in ("copy", "concatenate") and len(inputs) == 1:
            return inputs
        avals, several = [var.aval for var in equation.outvars], equation.primitive.multiple_results
        function = functools.partial(_bind, equation)
        node = Node(name, inputs, None if several else avals[0], params, function, equation, origin)
        self.effects += [node] * bool(equation.effects)
        return list(map(node.result, range(len(avals)), avals)) if several else [node]


def _bind(equation: Any, *operands: Any) -> Any:
    return equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))


def _classic(equation: Any) -> tuple[str, dict[str, Any]]:
    """Its name and parameters, which `jax_custom_jvp3` and `jax_remat3` hide."""
    inner: Any = equation.params.get("_prim")
    name = {"CustomJVPTraced": "custom_jvp_call", "RematTraced": "remat2"}.get(type(inner).__name__)
    if not name:
        return equation.primitive.name, equation.params
    expanded = jax.make_jaxpr(lambda *xs: inner.expand(*inner.in_tree.unflatten(xs)))
    body = expanded(*(x.aval for x in equation.invars))
    return name, {**inner.params, "call_jaxpr": body, "jaxpr": body, "differentiated": False}


def unwrapped(equation: Any) -> tuple[Any, dict[str, Any]]:
    """Its primitive and parameters, or those of the one that it gives run-time sizes."""
    if equation.primitive.name != "blocked_sized":
        return equation.primitive, equation.params
    return equation.params["inner"].primitive, dict(equation.params["inner"].params)


def is_ours(equation: Any) -> bool:
    primitive, params = unwrapped(equation)
    return isinstance(params.get("move"), Movement) or primitive is stages_p


def makes_images(equation: Any) -> bool:
    return equation.primitive.name == "conv_general_dilated" or is_ours(equation)


def holds_layers(node: Node) -> bool:
    """Whether it is, or has within it, a product, a convolution or one of our primitives."""
    inner = equations(node.equation) if node.equation else ()
    return any(makes_images(each) or each.primitive.name == "dot_general" for each in inner)


def holds_images(node: Node) -> bool:
    """Whether it is, or has within it, a convolution or one of our primitives."""
    return node.equation is not None and any(map(makes_images, equations(node.equation)))
