"""Makes consecutive moves one pass where an engine can, and none where they cancel."""

from __future__ import annotations

import dataclasses
from typing import Any

from jax_blocked._moves.pixel_shuffle import PixelShuffle
from jax_blocked._nn.resize import Resample, takes_operand, unchanged
from jax_blocked._rewrite.graph.graph import Graph, Node, Stored, shared
from jax_blocked._rewrite.graph.match import Pattern, Rewrite, rewritten
from jax_blocked._rewrite.values.nodes import is_move, reordered


def merge_moves(graph: Graph) -> Graph:
    graph, count = shared(graph, ("view", "reorder", "regroup", "join", "clear")), 0
    while count != len(graph.nodes):
        count, graph = len(graph.nodes), rewritten(graph, _REWRITES)
    return rewritten(
        graph, [(Pattern("clear"), _drop_clearing), (Pattern("rounded"), _round_first)]
    )


def _write_in_layout(node: Node, move: Node) -> Node:
    return move.but(aval=node.aval, users=node.users)


def _cancel_pixel_shuffles(node: Node, first: Node) -> Node | None:
    a, b = first.params["move"], node.params["move"]
    undoes = (a.axes, a.factor, a.mode, not a.inverse) == (b.axes, b.factor, b.mode, b.inverse)
    return reordered(first.inputs[0], node.form.layout) if undoes else None


def _permute_parts(node: Node, join: Node) -> Node | None:
    """A shuffle or a cut reads the parts of a concatenation or of a shuffle."""
    groups = node.params["groups"], join.params["groups"]
    if node.params["axis"] != join.params["axis"] or 1 not in groups:
        return None
    return node.but(inputs=join.inputs, params={**node.params, "groups": max(groups)})


def _rejoin(node: Node) -> Node | None:
    """All parts of a cut, in order, are what was cut."""
    if not all(part.name == "result" and len(part.users) == 1 for part in node.inputs):
        return None
    [cut] = node.inputs[0].inputs
    if cut.name != "cut" or [(*x.inputs, x.params["index"]) for x in node.inputs] != [
        (cut, index) for index in range(len(cut.params["sizes"]))
    ]:
        return None
    whole = _permute_parts(node, cut)
    return whole.inputs[0] if whole and len(whole.inputs) == whole.params["groups"] == 1 else whole


def _resize_at_once(node: Node, first: Node) -> Node | None:
    [stage], [earlier] = node.params["stages"], first.params["stages"]
    pairs = list(zip(earlier.op.axes, stage.op.axes))
    if not all(unchanged(a.size) in (a, b) for a, b in pairs):
        return None
    op = dataclasses.replace(
        stage.op, axes=tuple(b if a == unchanged(a.size) else a for a, b in pairs)
    )
    earlier_matrices, matrices = iter(first.inputs[1:]), iter(node.inputs[1:])
    inputs = [first.inputs[0]]
    for a, b in pairs:
        inputs += (
            [next(earlier_matrices)]
            if takes_operand(a)
            else [next(matrices)]
            if takes_operand(b)
            else []
        )
    return node.but(inputs=inputs, params={"stages": (dataclasses.replace(stage, op=op),)})


def _round_first(node: Node) -> Node | None:
    """Rounding by scalars goes before a move, which then has a quarter of the bytes."""
    move, *operands = node.inputs
    is_plain = move.name == "join" or isinstance(move.params.get("move"), PixelShuffle)
    if not is_plain or len(move.users) > 1 or any(x.shape != () for x in operands):
        return None
    parts = (
        node.but(inputs=[x, *operands], aval=Stored(x.form, node.dtype), users=[move])
        for x in move.inputs
    )
    return move.but(inputs=[_round_first(x) or x for x in parts], aval=node.aval, users=node.users)


def _drop_clearing(node: Node) -> Node | None:
    """Our moves and stages write zeros into their padding."""
    [x] = node.inputs
    made = x.inputs[0] if x.name == "view" else x
    return (
        x
        if is_move(made) or made.name in ("reorder", "regroup", "stages", "post_op", "rounded")
        else None
    )


def _twice(name: str, where: Any) -> Pattern:
    return Pattern(name, [Pattern(name, label="first", where=where, alone=True)], where=where)


_JOIN = Pattern("join", label="join", alone=True)
_REWRITES: list[Rewrite] = [
    (Pattern("reorder", [Pattern("move", label="move", alone=True)]), _write_in_layout),
    (_twice("move", lambda x: isinstance(x.params["move"], PixelShuffle)), _cancel_pixel_shuffles),
    (_twice("stages", lambda x: isinstance(x.params["stages"][0].op, Resample)), _resize_at_once),
    (Pattern("join", [_JOIN]), _permute_parts),
    (Pattern("cut", [_JOIN]), _permute_parts),
    (Pattern("join"), _rejoin),
]
