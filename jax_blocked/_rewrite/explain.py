"""Lists the moves and layers in a function without running it."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_blocked._layout.arguments import as_flag
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Dim, Shape
from jax_blocked._moves.movement import Movement
from jax_blocked._moves.padding import ClearPadding
from jax_blocked._nn.image import Slot
from jax_blocked._nn.norms import Sums
from jax_blocked._nn.post_ops import BIAS, CENTER, RESIDUAL, SCALE, Arithmetic, By, PostOp
from jax_blocked._nn.stages import Stage, calls, image_dtypes, leading_shape
from jax_blocked._rewrite.explanation import Explanation, Row
from jax_blocked._rewrite.graph.graph import Node
from jax_blocked._rewrite.graph.jaxprs import graph_of
from jax_blocked._rewrite.passes.emit import REASON_PREFIX
from jax_blocked._rewrite.program import EXPLAINING
from jax_blocked._xla.jaxprs import programs_in, source_line
from jax_blocked._xla.symbols import is_run_time, span

_POST_OP_NAMES: dict[PostOp, str] = {
    CENTER: "center",
    SCALE: "scale",
    BIAS: "bias",
    RESIDUAL: "residual",
}


def explain(fn: Callable[..., Any], *args: Any, layers: bool = False) -> Explanation:
    """Each move in `fn(*args)` on a CPU, inner `jit`s and loops included.

    Args:
        fn: A function that `jax.jit` accepts. It is traced, and not run.
        args: Its arguments, or `jax.ShapeDtypeStruct`s for them.
        layers: Also lists convolutions, pools, norms and resizing, with what is fused into each.

    Returns:
        An object that prints as a table, and whose `.to_json()` gives a JSON string. Each row has
        an `id`, the ids of the rows that its inputs come from, and its line in your source. A
        reorder that `optimize` inserted has a `reason`, and so has each convolution that it left
        to `lax`. Bytes moved are those written, padding included.

    Raises:
        Exception: Whatever tracing `fn` raises.

    Example:
        >>> import json, jax.numpy as jnp, jax_blocked as jb
        >>> explanation = jb.explain(lambda x: jb.to_blocked(x, "A4a"), jnp.ones(6))
        >>> [(row["operation"], row["bytes_moved"]) for row in json.loads(explanation.to_json())]
        [('reorder', 32)]
    """
    walk = _Walk(as_flag(layers, "explain: layers"))
    with EXPLAINING(True):
        walk.through(jax.make_jaxpr(lambda *args: fn(*args))(*args), [], repeats=1)
    return Explanation(walk.rows)


_Origins = frozenset[int]  # The nearest rows that a value is computed from.
_NONE: _Origins = frozenset()


class _Walk:
    def __init__(self, layers: bool) -> None:
        self._layers = layers
        self.rows: list[Row] = []

    def through(
        self, jaxpr: Any, inputs: Sequence[_Origins], repeats: Dim, stays: str | None = None
    ) -> list[_Origins]:
        """`stays` is why the rewrite left the whole jaxpr as it was."""
        graph = graph_of(jaxpr)
        # A program takes the last of its equation's operands, except for a loop's test.
        known: dict[Node, Any] = dict(zip(graph.inputs[::-1], inputs[::-1]))
        for node in graph.nodes:
            given = [known[x] for x in node.inputs]
            if node.name == "result":
                known[node] = given[0][node.params["index"]]
            elif node.equation:
                results = self._results(node, given, repeats, stays)
                known[node] = results if node.aval is None else results[0]
            else:
                known.setdefault(node, _NONE)
        return [known[node] for node in graph.outputs]

    def _results(
        self, node: Node, inputs: list[_Origins], repeats: Dim, stays: str | None
    ) -> list[_Origins]:
        scopes = re.split("[/()]", str(node.origin.name_stack))
        reasons = [s.removeprefix(REASON_PREFIX) for s in scopes if s.startswith(REASON_PREFIX)]
        if node.name == "blocked_sized":
            node, inputs = _with_examples(node), inputs[1:]
        reason, move = reasons[-1] if reasons else None, node.params.get("move")
        origins, count, stays = _NONE.union(*inputs), len(node.equation.outvars), reason or stays
        if node.name == "conv_general_dilated" and stays:
            x, y = (Form(ROW_MAJOR, array.shape) for array in (node.inputs[0], node))
            row = _row("lax_conv", "dense", [x], [y], node.inputs[0].dtype, node.dtype)
            return [self._add(row, origins, node.origin, repeats=repeats, reason=stays)]
        if isinstance(move, Movement) and not isinstance(move, ClearPadding):
            row = _move_row(move, node.inputs[0].aval)
            reason = reason if move.name in ("reorder", "reshape") else None
            return [self._add(row, origins, node.origin, repeats=repeats, reason=reason)] * count
        if node.name == "blocked_nn":
            return [self._add_stages(node, inputs, repeats)] * count
        programs = programs_in(node.equation)
        if platforms := node.params.get("branches_platforms"):
            on_cpu = [names is None or "cpu" in names for names in platforms]
            programs = [programs[on_cpu.index(True)]]
        repeats *= node.params["length"] if node.name == "scan" else 1
        results = [_NONE if programs else origins] * count
        for program in programs:
            found = self.through(program, inputs, repeats, stays)
            found = found if len(found) == count else [origins] * count
            results = [a | b for a, b in zip(results, found)]
        return results

    def _add_stages(self, node: Node, inputs: list[_Origins], repeats: Dim) -> _Origins:
        stages, x, origins, rest = (
            node.params["stages"],
            node.inputs[0],
            inputs[0],
            iter(inputs[1:]),
        )
        dtypes = iter(image_dtypes(stages, x.dtype))
        for call in calls(stages, x.dtype):
            for count, stage in enumerate(call, 1):
                origins = origins.union(*(next(rest) for _ in stage.operands[1:]))
                kind = "layer" if count == len(call) else "chained"
                row = _stage_row(stage, kind, leading_shape(stages, x.aval), next(dtypes))
                if self._layers or row.operation == "shuffle":
                    source_info = stage.note.source_info or node.origin
                    origins = self._add(row, origins, source_info, repeats=repeats)
        return origins

    def _add(self, row: Row, inputs: _Origins, source_info: Any, **fields: Any) -> _Origins:
        fields |= {"id": len(self.rows), "source": source_line(source_info)}
        self.rows.append(dataclasses.replace(row, input_ids=tuple(sorted(inputs)), **fields))
        return frozenset([fields["id"]])


def _with_examples(node: Node) -> Node:
    """The operation that it gives run-time sizes, on the whole batch."""
    inner, depth = node.params["inner"], len(node.params["levels"])
    batch, shape = node.equation.outvars[0].aval.shape[:depth], inner.shapes[0]
    params = dict(inner.params)
    own = (
        params["move"].sources[0].stored_shape
        if "move" in params
        else params["stages"][0].operands[0].shape
    )
    is_alone = depth and len(shape) > len(own) and shape[0] == 1  # As a batch of one.
    x = node.inputs[1].but(
        aval=jax.core.ShapedArray(batch + shape[bool(is_alone) :], node.inputs[1].dtype)
    )
    return node.but(name=inner.primitive.name, params=params, inputs=[x])


def _bounded(form: Form) -> Form:
    return Form(form.layout, tuple(span(dim) if is_run_time(dim) else dim for dim in form.shape))


def _stage_row(stage: Stage, kind: str, leading: Shape, dtype: Any) -> Row:
    def whole(slot: Slot) -> Form:
        form = slot.form or Form(ROW_MAJOR, slot.shape)
        return Form(form.layout, leading * slot.by_example + form.shape)

    op = stage.op
    name = type(op).__name__.lower() if op.kind is None or isinstance(op, Sums) else op.kind.name
    results, new = list(map(whole, stage.written)), np.dtype(stage.written[0].dtype(dtype))
    row = _row(name, kind, [whole(stage.operands[0])], results, dtype, new)
    fused = (_POST_OP_NAMES.get(_plain(each)) or str(each.name) for each in stage.post_ops)
    return dataclasses.replace(row, fused=(*stage.note.absorbed, *fused))


def _plain(op: PostOp) -> PostOp:
    return Arithmetic(op.name) if isinstance(op, Arithmetic) and op.by != By.ELEMENT else op


def _row(name: str, kind: str, inputs: list[Form], outputs: list[Form], old: Any, new: Any) -> Row:
    inputs, outputs = list(map(_bounded, inputs)), list(map(_bounded, outputs))
    stored = sum(math.prod(form.stored_shape) for form in outputs)
    written = stored * new.itemsize * (kind not in ("view", "chained"))
    return Row(name, str(new), inputs, outputs, kind, written, _padding_share(outputs), 1, str(old))


def _padding_share(forms: Sequence[Form]) -> float | None:
    room = sum(math.prod(form.stored_shape) for form in forms)
    used = sum(form.count for form in forms)
    return 0.0 if room == used else 1 - used / room if isinstance(room, int) else None


def _move_row(move: Movement, operand: Any) -> Row:
    batch, dtype = move.batch_shape(operand), move.result_dtype(operand.dtype)
    inputs, outputs = (
        [Form(f.layout, batch + f.shape) for f in side] for side in (move.sources, move.targets)
    )
    row = _row(move.name, "copy" if move.passes else "view", inputs, outputs, operand.dtype, dtype)
    scratch = sum(form.count for form in row.outputs) * dtype.itemsize * (move.passes == 2)
    # The batch cancels, so the share is a number even where the batch is symbolic.
    return dataclasses.replace(
        row,
        bytes_moved=row.bytes_moved + scratch,
        padding_share=_padding_share(list(map(_bounded, move.targets))),
    )
