"""The passes in order, from recognizing to emitting."""

from collections.abc import Sequence
from typing import Any

from jax_blocked._rewrite.graph.graph import Graph, Node
from jax_blocked._rewrite.graph.jaxprs import graph_of, holds_layers
from jax_blocked._rewrite.passes.constants import pack_kernels
from jax_blocked._rewrite.passes.emit import emit
from jax_blocked._rewrite.passes.fuse import fuse
from jax_blocked._rewrite.passes.in_place import in_place
from jax_blocked._rewrite.passes.layouts import choose_layouts
from jax_blocked._rewrite.passes.merge import merge_moves
from jax_blocked._rewrite.passes.recognize import recognize
from jax_blocked._rewrite.rules.control_flow import Bodies
from jax_blocked._rewrite.values.value import Value


def rewrite(jaxpr: Any, constants: Sequence[Any]) -> Any:
    """It as a function of the same operands. `constants` has the value of each, or None."""
    return Bodies(_laid_out, _finished).whole(jaxpr, constants)


def _laid_out(jaxpr: Any, operands: Sequence[Any], bodies: Bodies) -> tuple[list[Any], list[Node]]:
    graph = graph_of(jaxpr, operands)
    if any(isinstance(x, Value) for x in operands) or any(map(holds_layers, graph.nodes)):
        graph = recognize(graph)
    return choose_layouts(graph, operands, bodies)


def _finished(graph: Graph, *operands: Any) -> list[Any]:
    return emit(in_place(fuse(pack_kernels(merge_moves(graph)))), *operands)
