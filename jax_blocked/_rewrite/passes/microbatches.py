"""Takes a few examples at a time through the part of a program whose images outgrow the cache.

XLA maps such large temporaries afresh in each call, and each layer then reads them from memory.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_blocked._nn.operation import Flags, varying
from jax_blocked._nn.primitive import stages_p
from jax_blocked._nn.stages import leading_shape
from jax_blocked._rewrite.graph.graph import Graph, Node
from jax_blocked._rewrite.graph.jaxprs import graph_of, is_ours, unwrapped
from jax_blocked._rewrite.passes.emit import emit
from jax_blocked._rewrite.passes.examples import ByExample, by_example
from jax_blocked._xla.after import true_after
from jax_blocked._xla.extension import _native
from jax_blocked._xla.primitive import chosen

_BYTES_PER_THREAD = 10 << 20
_LARGE = 1.5  # So many times the budget make a step worth cutting.
# What a byte costs, where one that a large step no longer writes to memory gains 1. XLA copies
# those that enter or leave the loop, and each microbatch reads the weights again.
_BOUNDARY_COST, _WEIGHT_COST = 2, 0.5
_MOST_UNROLLED = 4  # A loop of XLA's copies more, but its program does not grow with the batch.

Run = dict[Node, ByExample]


class _Segment(NamedTuple):
    nodes: Run
    count: int  # type: ignore[assignment]


def budget() -> float:
    """For the images of a microbatch. A loop over a sharded batch would gather it."""
    if jax.device_count() > 1 or not jax.sharding.get_abstract_mesh().empty:
        return math.inf
    return _BYTES_PER_THREAD * _native.cpus()


def in_microbatches(jaxpr: Any, operands: Sequence[Any]) -> Any:
    graph = graph_of(jaxpr)
    batch = _batch_size(graph)
    if graph.effects or batch < 2:
        return jaxpr
    segments = [found for run in _runs(graph, batch) if (found := _segment(run, batch))]
    if not segments:
        return jaxpr
    return jax.make_jaxpr(functools.partial(emit, _with_loops(graph, segments, batch)))(*operands)


def _bytes(node: Node) -> int:
    size = math.prod(node.shape) if isinstance(node.aval, jax.core.ShapedArray) else 0
    return size * node.dtype.itemsize if size and isinstance(size, int) else 0


def _image(kernel: Node) -> Node:
    return kernel.inputs[kernel.name == "blocked_sized"]  # That one takes the sizes first.


def _batch_size(graph: Graph) -> int:
    """Of the largest image that a kernel reads."""
    kernels = [
        node for node in graph.nodes if node.equation and unwrapped(node.equation)[0] is stages_p
    ]
    largest = max(kernels, key=lambda node: _bytes(_image(node)), default=None)
    if largest is None or not _bytes(image := _image(largest)):
        return 1
    if largest.name == "blocked_sized":
        return image.shape[0] if largest.params["levels"] and largest.params["levels"][0][1] else 1
    return (*leading_shape(largest.params["stages"], image.aval), 1)[0]


def _runs(graph: Graph, batch: int) -> Iterator[Run]:
    """Consecutive nodes that keep the examples apart. What does not need them may come between."""
    run: Run = {}
    for node in graph.nodes:
        step, follows = by_example(node, batch), any(x in run for x in node.inputs)
        if follows and not (step and all(f or x not in run for x, f in zip(node.inputs, step.cut))):
            yield run
            run, follows = {}, False
        # A vector of parameters may be as long as the batch by chance.
        starts = node.equation and (is_ours(node.equation) or _bytes(node) > budget() / batch)
        if step and (follows or starts):
            run[node] = step
    yield run


def _segment(run: Run, batch: int) -> _Segment | None:
    """All its large steps, from and to the places where cutting it costs least."""
    nodes, live = list(run), _live_bytes(run)
    written = list(map(_written_bytes, nodes))
    large = [i for i, size in enumerate(written) if size and live[i] + size > _LARGE * budget()]
    if not large:
        return None
    peak = max(live[i] + written[i] for i in large)
    count = next((n for n in range(2, batch) if batch % n == 0 and peak <= n * budget()), batch)
    weights = (sum(_bytes(x) for x, f in zip(n.inputs, run[n].cut) if not f) for n in nodes)
    reread = [size * (count - 1) * _WEIGHT_COST for size in (0, *itertools.accumulate(weights))]
    places = [i for i in range(len(nodes) + 1) if i == len(nodes) or nodes[i].name != "result"]
    (opening, start), (closing, end) = (
        min((_BOUNDARY_COST * live[i] - reread[i], i) for i in places if i <= large[0]),
        min((_BOUNDARY_COST * live[i] + reread[i], i) for i in places if i > large[-1]),
    )
    if opening + closing >= sum(written[i] for i in large):
        return None
    return _Segment({node: run[node] for node in nodes[start:end]}, count)


def _live_bytes(run: Run) -> list[int]:
    """Of the examples' arrays, before each node and after the last."""
    index = {node: i for i, node in enumerate(run)}
    changes = [0] * (len(run) + 2)
    for x in {*run, *(x for node in run for x in chosen(node.inputs, run[node].cut))}:
        last = max((index.get(y, len(run) * (x in run)) for y in x.users), default=0)  # type: ignore[arg-type]
        changes[index.get(x, -1) + 1] += _bytes(x)
        changes[last + 1] -= _bytes(x)
    return list(itertools.accumulate(changes))


def _written_bytes(node: Node) -> int:
    """By a kernel. XLA fuses much of the rest."""
    if not (node.equation and is_ours(node.equation)):
        return 0
    if node.name == "blocked_sized":
        return sum(_bytes(y) for y in node.users if y)
    if move := node.params.get("move"):
        return sum(map(_bytes, [node] if node.aval else filter(None, node.users))) * move.passes
    slots = node.params["stages"][-1].results
    return sum(_bytes(y) for y in node.users if y and not slots[y.params["index"]].is_passed_on)


def _with_loops(graph: Graph, segments: Sequence[_Segment], batch: int) -> Graph:
    inner = {node: segment for segment in segments for node in segment.nodes}
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node not in inner:
            new[node] = node.but(inputs=[new[x] for x in node.inputs])
        elif node is next(reversed(run := inner[node].nodes)):
            reads = (pair for y in run for pair in zip(y.inputs, run[y].cut) if pair[0] not in run)
            inputs = list(dict.fromkeys(reads))
            outputs = [x for x in run if any(y not in run for y in x.users)]
            function = _loop(run, inputs, outputs, inner[node].count, batch)
            call = Node("microbatches", [new[x] for x, _ in inputs], None, function=function)
            new |= {x: call.result(i, x.aval) for i, x in enumerate(outputs)}
    return Graph([new[x] for x in graph.inputs], [new[x] for x in graph.outputs], [])


def _loop(
    run: Run, inputs: Sequence[tuple[Node, bool]], outputs: Sequence[Node], count: int, batch: int
) -> Any:
    cut: Flags = tuple(flag for _, flag in inputs)

    def on(size: int, *operands: Any) -> list[Any]:
        new = {pair: Node("input", [], None) for pair in inputs}
        for node, step in run.items():
            taken = [new[pair] for pair in zip(node.inputs, step.cut)]
            function = node.function if size == batch else step.on(size)
            new[node, True] = node.but(inputs=taken, function=function)
        graph = Graph([new[pair] for pair in inputs], [new[y, True] for y in outputs], [])
        return emit(graph, *operands)

    @jax.custom_jvp
    def loop(*operands: Any) -> list[Any]:
        each = varying(functools.partial(on, batch // count), operands, cut)
        if count <= _MOST_UNROLLED:
            return _unrolled(each, chosen(operands, cut), range(0, batch, batch // count))
        parts = [x.reshape(count, batch // count, *x.shape[1:]) for x in chosen(operands, cut)]
        _, results = lax.scan(lambda _, xs: (None, each(*xs)), None, parts, count)
        return [y.reshape(batch, *y.shape[2:]) for y in results]

    @functools.partial(loop.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        """A gradient keeps the images anyway, and a loop would copy each."""
        moving = [not isinstance(tangent, SymbolicZero) for tangent in tangents]
        whole = varying(functools.partial(on, batch), primals, moving)
        return jax.jvp(whole, chosen(primals, moving), chosen(tangents, moving))

    return loop


def _unrolled(each: Any, operands: Sequence[Any], starts: range) -> list[Any]:
    """Each turn's start waits for the turn before, or XLA would hold the images of all at once."""
    turns, ready = [], jnp.array(True)
    each = jax.jit(each, inline=True)  # It is traced once.
    for start in starts:
        at = jnp.where(ready, start, 0)
        turns.append(each(*(lax.dynamic_slice_in_dim(x, at, starts.step) for x in operands)))
        for y in turns[-1]:
            if not jnp.issubdtype(y.dtype, jax.dtypes.extended):
                ready &= true_after(y.ravel()[:1].real.astype(jnp.float32)).all()
    return [lax.concatenate(parts, 0) for parts in zip(*turns)]
