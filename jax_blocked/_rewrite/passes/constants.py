"""Computes, while tracing, what depends on no argument: closed-over weights, and tables."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_blocked._moves.scaling import Dequantize
from jax_blocked._nn.packing import pack, packing
from jax_blocked._rewrite.graph.facts import ELEMENTWISE, is_known
from jax_blocked._rewrite.graph.graph import Graph, Node, Stored, ordered
from jax_blocked._rewrite.graph.match import ANY, Pattern, rewritten
from jax_blocked._rewrite.sizes.evaluation import Evaluation, dims_in
from jax_blocked._xla.symbols import has_run_time, is_run_time, room_for

_MOVES = "iota", "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev"
_FOLDED = {*ELEMENTWISE, *_MOVES, "reduce_sum", "blocked_scale"} - {"pvary"}
_LARGEST_RESULT = 2**24

# What has been made from constants, for the programs of all shapes to share.
_Copies = MutableMapping[Hashable, jax.Array]
_PACKED: _Copies = {}
# Most of these are only a step on the way to packing, so they stay only while a program has them.
_FOLDED_KERNELS: _Copies = weakref.WeakValueDictionary()


def known_nodes(graph: Graph, *, from_arrays: bool, from_sizes: bool = False) -> set[Node]:
    """Those that follow from constant numbers, and if so asked from arrays or run-time sizes."""
    known: set[Node] = set()
    for node in graph.nodes:
        if node.name == "constant":
            follows = (from_arrays or node.shape == ()) and is_known(node)
        elif node.name == "dim_as_value":
            follows = from_sizes and is_run_time(node.params["dim"])
        else:
            follows = node.name in _FOLDED and known.issuperset(node.inputs)
            follows = follows and (from_sizes or not has_run_time(node.shape)) and _is_small(node)
        if follows:
            known.add(node)
    return known


def _is_small(node: Node) -> bool:
    """Or no larger than what it is made from, as the transposed table of a vocabulary is."""
    size, *given = (math.prod(room_for(x.shape)) for x in (node, *node.inputs))
    return isinstance(size, int) and size <= max([_LARGEST_RESULT, *given])


def evaluated(nodes: Sequence[Node]) -> list[np.ndarray]:
    """All in one program, since each takes a compilation. Run-time sizes are at their greatest."""
    needed = ordered(nodes)
    leaves = [node for node in needed if node.name == "constant" and node.shape != ()]

    def evaluate(*arrays: Any) -> list[Any]:
        values = dict(zip(leaves, arrays))
        for node in needed:
            if node not in values:
                inputs = (values[x] for x in node.inputs)
                values[node] = node.function(*inputs) if node.function else node.params["value"]
        return [values[node] for node in nodes]

    def at_greatest(*arrays: Any) -> list[Any]:
        at = Evaluation(jnp.array([bound.max for bound in dims[0].scope.bounds]), native=False)
        return list(map(at.cleared, at.call(evaluate, *arrays)))

    if not nodes:
        return []
    dims = [dim for node in needed if node.equation for dim in dims_in(node.equation)]
    arrays = [np.asarray(node.params["value"], node.dtype) for node in leaves]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.disable_jit(False):
        program = jax.jit(at_greatest if dims else evaluate).lower(*arrays).compile()
        return list(map(np.asarray, program(*arrays)))


def fold_kernels(graph: Graph) -> Graph:
    """Makes constants of the kernels that are computed from constants, so that they get packed.

    The same goes for the scales of our own moves, which rules must know.
    """
    known = known_nodes(graph, from_arrays=True)
    products = (x for x in graph.nodes if x.name in ("conv_general_dilated", "dot_general"))
    wanted = [
        x.inputs[x.name != "dot_general" or x.inputs[1] in known]
        for x in products
        if not all(map(_is_dequantized, x.inputs))
    ]
    wanted += [table for x in graph.nodes if x.name == "blocked_scale" for table in x.inputs[1:3]]
    kernels = list({x: None for x in wanted if x in known and x.function})
    folded = {}
    for node, value in zip(kernels, evaluated(kernels)):
        recipe = _recipe(ordered([node]))
        params = {"value": _made_once(_FOLDED_KERNELS, recipe, None, value.view), "recipe": recipe}
        folded[node] = Node("constant", [], node.aval, params)
    return graph.mapped(lambda old, _: folded.get(old)) if folded else graph


def _is_dequantized(node: Node) -> bool:
    """Whether only moves lie between it and our own `dequantize`."""
    while node.name in (*_MOVES, "pad", "result") or "move" in node.params:
        if isinstance(node.params.get("move"), Dequantize):
            return True
        if not node.inputs:
            break
        node = node.inputs[0]
    return False


def pack_kernels(graph: Graph) -> Graph:
    kernel = Pattern("kernel", [Pattern(label="weights", where=is_known)], "kernel")
    patterns = (Pattern("stages", [ANY, kernel, *zero_point]) for zero_point in ([], [ANY]))
    return rewritten(graph, [(pattern, _pack) for pattern in patterns])


def _pack(node: Node, kernel: Node, weights: Node) -> Node:
    [stage], axes = node.params["stages"], kernel.params["axes"]
    op = packing(stage.op, node.inputs[0].dtype)
    dtype = op.operands[1].dtype(kernel.dtype)

    def packed() -> np.ndarray:
        value = np.asarray(weights.params["value"]).transpose(axes).astype(kernel.dtype, copy=False)
        return pack(value.reshape(kernel.shape).astype(dtype, copy=False), op)

    recipe = weights.params["recipe"] if "recipe" in weights.params else _recipe([weights])
    groups = getattr(stage.op, "of", stage.op).groups
    value = _made_once(_PACKED, recipe, (axes, op.kernel, kernel.dtype, dtype, groups), packed)
    inputs = [
        node.inputs[0],
        Node("constant", [], Stored(op.kernel, dtype), {"value": value}),
        *node.inputs[2:],
    ]
    return node.but(inputs=inputs, params={"stages": (dataclasses.replace(stage, op=op),)})


class _Recipe(NamedTuple):
    """How a constant follows from arrays that never change."""

    key: Hashable
    arrays: list[jax.Array]


def _recipe(nodes: Sequence[Node]) -> _Recipe | None:
    """For the last of these, which need no others. None if it reads a NumPy array."""
    positions, steps, arrays = {node: i for i, node in enumerate(nodes)}, list[Hashable](), []
    for node in nodes:
        value = node.params.get("value")
        if node.name != "constant":
            steps.append((node.name, *node.params.items(), *(positions[x] for x in node.inputs)))
        elif node.shape == ():
            steps.append((node.aval, np.asarray(value).tobytes()))
        elif isinstance(value, jax.Array):
            steps.append(id(value))
            arrays.append(value)
        else:
            return None
    return _Recipe(tuple(steps), arrays) if arrays else None


def _made_once(
    copies: _Copies, recipe: _Recipe | None, way: Hashable, make: Callable[[], np.ndarray]
) -> Any:
    """It is forgotten as soon as any array that it is made from is freed."""
    if recipe is None:
        return make()
    key = recipe.key, way
    if (copy := copies.get(key)) is None:
        # As an array of JAX's, it is passed to every executable without a further copy.
        with jax.core.eval_context(), jax.default_device(*recipe.arrays[0].devices()):
            copy = copies[key] = jax.device_put(make())
        for array in recipe.arrays:
            weakref.finalize(array, copies.pop, key, None)
    return copy
