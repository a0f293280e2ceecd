"""Lists the data movement in a function without running it."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import describe
from jax_blocked._layout.limits import MAX_OWNED_AXES
from jax_blocked._layout.shapes import Bounded, Dim
from jax_blocked._moves.movement import Movement
from jax_blocked._moves.padding import ClearPadding


@dataclasses.dataclass(frozen=True)
class _Step:
    operation: str
    dtype: str
    inputs: list[Form]
    outputs: list[Form]
    kind: str
    bytes_moved: Dim
    padding_share: float | None
    repeats: Dim
    input_dtype: str | None = None  # Older pickles lack it.


class Explanation:
    """What `explain` found. It prints as a table."""

    def __init__(self, steps: list[_Step]) -> None:
        self._steps = steps

    def to_json(self) -> str:
        """A JSON list with an object for each operation."""
        return json.dumps([vars(step) for step in self._steps], default=_to_json, indent=2)

    def __repr__(self) -> str:
        rows = [("operation", "dtype", "from", "to", "kind", "bytes moved", "padding")]
        for step in self._steps:
            rows.append(
                (
                    step.operation + ("" if step.repeats == 1 else f" x{step.repeats}"),
                    " to ".join(dict.fromkeys([step.input_dtype or step.dtype, step.dtype])),
                    " + ".join(map(_label, step.inputs)),
                    " + ".join(map(_label, step.outputs)),
                    step.kind,
                    format(step.bytes_moved, "," if isinstance(step.bytes_moved, int) else ""),
                    "?" if step.padding_share is None else f"{step.padding_share:.1%}",
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], *args: Any) -> Explanation:
    """Each move in `fn(*args)`, inner `jit`s and loops included.

    Args:
        fn: A function that `jax.jit` accepts. It is traced, and not run.
        args: Its arguments, or `jax.ShapeDtypeStruct`s for them.

    Returns:
        An object that prints as a table, and whose `.to_json()` gives a JSON string. Bytes moved
        are those written, padding included.

    Raises:
        Exception: Whatever tracing `fn` raises.

    Example:
        >>> import json, jax.numpy as jnp, jax_blocked as jb
        >>> explanation = jb.explain(lambda x: jb.to_blocked(x, "A4a"), jnp.ones(6))
        >>> [(row["operation"], row["bytes_moved"]) for row in json.loads(explanation.to_json())]
        [('reorder', 32)]
    """
    return Explanation(list(_steps(jax.make_jaxpr(fn)(*args).jaxpr, repeats=1)))


def _steps(jaxpr: Any, repeats: Dim) -> Iterator[_Step]:
    for equation in jaxpr.eqns:
        move = equation.params.get("move")
        if isinstance(move, Movement) and not isinstance(move, ClearPadding):
            yield _step(move, equation.invars[0].aval, repeats)
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(equation.params):
            yield from _steps(inner, repeats * length)


def _step(move: Movement, operand: Any, repeats: Dim) -> _Step:
    batch = move.batch_shape(operand)
    inputs, outputs = (
        [Form(form.layout, batch + form.shape) for form in forms]
        for forms in (move.sources, move.targets)
    )
    stored = sum(math.prod(form.stored_shape) for form in outputs)
    logical = sum(form.count for form in outputs)
    written = (0, stored, stored + logical)[move.passes]
    # The batch cancels, so the share is a number even where the batch is symbolic.
    room = sum(math.prod(form.stored_shape) for form in move.targets)
    used = sum(form.count for form in move.targets)
    share = 0.0 if room == used else 1 - used / room if isinstance(room, int) else None
    kind = "copy" if move.passes else "view"
    old, new = operand.dtype, move.result_dtype(operand.dtype)
    size = written * new.itemsize
    return _Step(move.name, str(new), inputs, outputs, kind, size, share, repeats, str(old))


def _label(form: Form) -> str:
    return f"{form.shape} {describe(form.layout, form.ndim)}"


def _to_json(value: Any) -> Any:
    if isinstance(value, Form):
        return {
            "shape": value.shape,
            "layout": value.layout.tag(min(value.ndim, MAX_OWNED_AXES)),
            "blocks": [{"axis": a, "size": n} for a, n in enumerate(value.blocks) if n > 1],
            "physical_shape": value.stored_shape,
        }
    return vars(value) if isinstance(value, Bounded) else str(value)
