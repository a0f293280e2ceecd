"""A program as a graph. A pass makes another, of new nodes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import source_info_util

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR, describe
from jax_blocked._layout.shapes import Shape

# No primitive keeps one of these names in a graph.
OUR_NAMES = (
    *("input", "constant", "result", "move"),
    *("activation", "layer_norm", "resample", "quantize", "softmax", "attention"),
)
_AGES = itertools.count()


class Stored(NamedTuple):
    """The type of an array in a layout."""

    form: Form
    dtype: Any

    @property
    def shape(self) -> Shape:
        return self.form.shape


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An operation, or an "input", a "constant" or one "result" of one that has several."""

    name: str
    inputs: Sequence[Node]
    aval: Any  # JAX's type or a `Stored`. None if it has several results.
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    function: Any = None  # Of its inputs' arrays, unless `emit` knows its name.
    equation: Any = None  # That it comes from.
    origin: Any = None  # That one's source info, as seen from outside all `jit`s.
    reason: str | None = None  # Why it is there, for `explain`.
    # If a pattern was recognized: the node that it replaces, and what that has for its inputs.
    original: tuple[Node, Sequence[Node]] | None = None
    users: Sequence[Node | None] = ()  # In the latest graph that has it. None for an output.
    age: int = dataclasses.field(default_factory=_AGES.__next__, init=False)

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def form(self) -> Form:
        return self.aval.form if isinstance(self.aval, Stored) else Form(ROW_MAJOR, self.shape)

    def but(self, **changes: Any) -> Node:
        copy = object.__new__(Node)  # Each pass copies every node, and `replace` is slow.
        vars(copy).update(vars(self), age=next(_AGES), **changes)
        return copy

    def on(self, inputs: Sequence[Node]) -> Node:
        """The same operation on dense `inputs`, under a name that no later pass looks for."""
        name = self.name if self.name in ("constant", "result") else f"lax {self.name}"
        return self.but(name=name, inputs=inputs)

    def recognized(self, name: str, inputs: Sequence[Node], **params: Any) -> Node:
        """The same value under a name of its own, with `inputs` for all that is not constant."""
        return self.but(name=name, inputs=inputs, params=params, original=(self, inputs))

    def result(self, index: int, aval: Any) -> Node:
        return Node("result", [self], aval, {"index": index}, lambda results: results[index])

    @contextlib.contextmanager
    def located(self) -> Iterator[None]:
        """What is traced inside has this node's source line and settings."""
        if self.equation is None:
            yield
            return
        names = source_info_util.current_name_stack() + self.origin.name_stack
        traceback = self.origin.traceback
        with source_info_util.user_context(traceback, name_stack=names), self.equation.ctx.manager:
            yield


def ordered(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """They and what they need, as far as it is not `known`, the oldest first."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found and node not in known:
            found.add(node)
            waiting += node.inputs
    return sorted(found, key=lambda node: node.age)


class Graph:
    """What the outputs and the effects need."""

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], effects: Sequence[Node]
    ) -> None:
        self.inputs, self.outputs, self.effects = inputs, outputs, effects
        self.nodes = ordered([*inputs, *effects, *outputs])
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            node.users = users[node]
            for operand in node.inputs:
                users[operand].append(node)
        for node in outputs:
            users[node].append(None)

    def mapped(self, change: Callable[[Node, Node], Node | None]) -> Graph:
        """With each node replaced by `change(node, copy)`, or else by the copy, on new inputs."""
        new: dict[Node, Node] = {}
        copies: dict[Node, Node] = {}
        for node in self.nodes:
            copies[node] = copy = node.but(inputs=[new[x] for x in node.inputs])
            new[node] = found = change(node, copy) or copy
            # An earlier node that takes its place has users of its own.
            found.users = node.users if found.users is node.users else [*found.users, *node.users]
        inputs = [copies[node] for node in self.inputs]
        outputs, effects = ([new[x] for x in nodes] for nodes in (self.outputs, self.effects))
        return Graph(inputs, outputs, effects)

    def __repr__(self) -> str:
        ids = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            line = f"{ids[node]} = {node.name}({', '.join(ids[x] for x in node.inputs)})"
            if hasattr(node.aval, "shape"):
                layout = describe(node.form.layout, node.form.ndim)
                line += f": {node.dtype}{list(node.shape)} {layout}"
            lines.append(line + f"  # {node.reason}" * bool(node.reason))
        return "\n".join([*lines, f"return {', '.join(ids[node] for node in self.outputs)}"])


def shared(graph: Graph, names: Container[str]) -> Graph:
    """With each repeated operation of those names done once."""
    first: dict[Any, Node] = {}

    def share(_: Node, node: Node) -> Node | None:
        if node.name not in names:
            return None
        return first.setdefault((node.name, node.aval, *node.inputs, *node.params.items()), node)

    return graph.mapped(share)
