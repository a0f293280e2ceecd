"""Runs a graph, which under a trace makes it a jaxpr again."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._array.tensor import Tensor, pack, unpack
from jax_blocked._layout.form import Form
from jax_blocked._moves.padding import clear_padding
from jax_blocked._moves.permute import permute
from jax_blocked._moves.pixel_shuffle import PixelShuffle
from jax_blocked._moves.reorder import reorder
from jax_blocked._moves.reshape import reshape
from jax_blocked._moves.slice import Slice, plan_slice
from jax_blocked._nn.image import Slot, mapped
from jax_blocked._nn.norms import Sums
from jax_blocked._nn.primitive import run
from jax_blocked._nn.stages import Stage, operand_slots
from jax_blocked._rewrite.graph.graph import Graph, Node
from jax_blocked._rewrite.values.nodes import batch_of, one_image
from jax_blocked._xla.sharding import partitions, result_aval

# Starts the name of the scope in which a node with a reason is traced.
REASON_PREFIX = "jax_blocked: "


def because(reason: str | None) -> contextlib.AbstractContextManager[Any]:
    """Only a scope's name lasts through JAX's transformations, for `explain` to read."""
    return jax.named_scope(REASON_PREFIX + reason) if reason else contextlib.nullcontext()


def emit(graph: Graph, *operands: Any) -> list[Any]:
    values = evaluate(graph.nodes, dict(zip(graph.inputs, operands, strict=True)))
    return [values[node] for node in graph.outputs]


def evaluate(nodes: Sequence[Node], values: dict[Node, Any]) -> dict[Node, Any]:
    for node in nodes:
        if node.name == "constant":
            values[node] = node.params["value"]
        elif node not in values:
            arrays = [values[x] for x in node.inputs]
            with node.located(), because(node.reason):
                values[node] = (node.function or functools.partial(_emit_node, node))(*arrays)
    return values


def _emit_node(node: Node, *arrays: Any) -> Any:
    return _EMITTERS[node.name](node, *map(jnp.asarray, arrays))


def _regroup(node: Node, x: jax.Array) -> jax.Array:
    y = reshape(pack(x, node.inputs[0].form), node.shape, allowzero=True, layout=node.form.layout)
    return unpack(y, "optimize").data


def _move(node: Node, x: jax.Array, *tables: jax.Array) -> jax.Array:
    source, target, move = node.inputs[0].form, node.form, node.params["move"]
    if isinstance(move, Slice):
        return plan_slice(source, target, move.ranges)(x)[0]
    first = min(
        source.batch_ndim, target.batch_ndim, source.ndim - 3 * isinstance(move, PixelShuffle)
    )
    return dataclasses.replace(move, source=source.trailing(first), target=target.trailing(first))(
        x, *tables
    )[0]


def _permute(node: Node, *parts: jax.Array) -> list[jax.Array]:
    axis = node.params["axis"]
    sizes = node.params.get("sizes") or (node.shape[axis],)
    tensors = [Tensor(data, x.form) for data, x in zip(parts, node.inputs)]
    return [y.data for y in permute(tensors, axis, sizes, node.params["groups"])]


def channel_sums(x: jax.Array, form: Form, depth: int) -> jax.Array:
    """For each index of the first `depth` axes."""
    return mapped(functools.partial(run, (Stage(Sums(form)),)), depth)(x)[0]


def _stages(node: Node, *operands: jax.Array) -> jax.Array:
    def taken(x: jax.Array, source: Node, slot: Slot) -> jax.Array:
        if (
            slot.by_example and slot.shape == x.shape[:1] == x.shape
        ):  # A row for each example, sharded as those are.
            batch = batch_of(node.form)
            rows = result_aval(jax.typeof(operands[0]), batch + slot.shape, len(batch))
            sharding = rows.sharding if any(partitions(rows)) else None
            x = lax.broadcast_in_dim(x, rows.shape, [len(batch)], out_sharding=sharding)
        return x.astype(source.dtype)

    stages = node.params["stages"]
    return run(stages, *map(taken, operands, node.inputs, operand_slots(stages)))[0]


_EMITTERS: dict[str, Any] = {
    "view": lambda node, x: lax.reshape(x, node.form.stored_shape),
    "clear": lambda node, x: clear_padding(x, node.form),
    "reorder": lambda node, x: reorder(Tensor(x, node.inputs[0].form), node.form.layout).data,
    "regroup": _regroup,
    "move": _move,
    "join": lambda node, *parts: _permute(node, *parts)[0],
    "cut": _permute,
    "stages": _stages,
    "sums": lambda node, x: channel_sums(x, one_image(node.inputs[0].form), len(node.shape) - 1),
}
