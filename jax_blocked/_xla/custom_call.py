"""Emits the custom calls that docs/format.md specifies, partitionable along their batch axes."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_blocked._xla.extension  # noqa: F401  (registers the targets)
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import spread
from jax_blocked._layout.shapes import Bounded, Dim, Shape

_BUFFER_EXTENT = -1
_RUN_TIME_SIZE = -2
# jaxlib 0.10.2 copies the sharding rule, whose length grows with the results, to each of them. A
# call with more than these gets none, so XLA gathers its operands.
MAX_PARTITIONED_RESULTS = 256

# jax.ffi.ffi_call cannot carry the attributes that the partitioner needs.
_custom_call_p = Primitive("jax_blocked_custom_call")
_custom_call_p.multiple_results = True


def custom_call(
    target: str,
    operands: Sequence[jax.Array],
    results: Sequence[Any],
    /,
    *,
    batch_ndim: int,
    overwritten: int | None = None,
    **attributes: int | Sequence[int],
) -> list[jax.Array]:
    """Calls a handler from a lowering. Each of `results` has a `shape` and a `dtype`.

    All buffers share their first `batch_ndim` axes, and the handler treats those independently.
    The first result takes the place of the `overwritten` operand, or of a copy if that lives on.
    """
    return _custom_call_p.bind(
        *operands,
        target=target,
        results=tuple((tuple(result.shape), result.dtype) for result in results),
        batch_ndim=batch_ndim,
        overwritten=overwritten,
        attributes=tuple(
            (name, tuple(value) if isinstance(value, Sequence) else value)
            for name, value in {"version": int(target.rpartition("_v")[2]), **attributes}.items()
        ),
    )


def encode_size(dim: Dim) -> int:
    if isinstance(dim, Bounded):
        return _RUN_TIME_SIZE
    return dim if isinstance(dim, int) else _BUFFER_EXTENT


def descriptor(form: Form) -> tuple[int, ...]:
    order, blocks = spread(form.layout, form.ndim)
    sizes = map(encode_size, form.shape)
    return (form.ndim, len(blocks), *sizes, *order, *itertools.chain(*blocks))


@_custom_call_p.def_abstract_eval
def _custom_call_abstract_eval(*operands: Any, results: Any, **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, dtype) for shape, dtype in results]


def _custom_call_lowering(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    results: Any,
    batch_ndim: int,
    overwritten: int | None,
    attributes: Any,
) -> Any:
    ir = mlir.ir
    frontend: dict[str, Any] = {"num_batch_dims": ir.StringAttr.get(str(batch_ndim))}
    extra: dict[str, Any] = {"mhlo.frontend_attributes": ir.DictAttr.get(frontend)}
    shapes_in = [aval.shape for aval in ctx.avals_in]  # type: ignore[attr-defined]
    shapes_out = [shape for shape, _ in results]
    # A rule holds only numbers, and Shardy parses them as int32.
    if len(results) <= MAX_PARTITIONED_RESULTS and all(
        isinstance(dim, int) and dim < 2**31 for dim in itertools.chain(*shapes_in, *shapes_out)
    ):
        rule = _sharding_rule(shapes_in, shapes_out, batch_ndim)
        extra["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    encoded: dict[str, Any] = {
        name: np.array(value, np.int64) if isinstance(value, tuple) else np.int64(value)
        for name, value in attributes
    }
    aliases = {} if overwritten is None else {overwritten: 0}
    lowering = jax.ffi.ffi_lowering(target, operand_output_aliases=aliases, extra_attributes=extra)
    return lowering(ctx, *operands, **encoded)


def _sharding_rule(shapes_in: list[Shape], shapes_out: list[Shape], batch_ndim: int) -> str:
    """Shardy's rule: batch axes share their factors, and every other axis stays whole."""
    sizes: dict[str, int] = {}

    def new_factor(size: int) -> str:
        index = len(sizes)
        name = chr(ord("i") + index) if index < 18 else f"z_{index - 17}"
        sizes[name] = size
        return name

    batch = [new_factor(size) for size in shapes_out[0][:batch_ndim]]

    def factors(shapes: list[Shape]) -> str:
        names = ([*batch, *map(new_factor, shape[batch_ndim:])] for shape in shapes)
        return ", ".join(f"[{', '.join(axes)}]" for axes in names)

    rule = f"({factors(shapes_in)})->({factors(shapes_out)})"
    if sizes:
        rule += " {" + ", ".join(f"{name}={size}" for name, size in sizes.items()) + "}"
    if whole := list(sizes)[batch_ndim:]:
        rule += " need_replication={" + ", ".join(whole) + "}"
    return f"#sdy.op_sharding_rule<{rule}, custom>"


mlir.register_lowering(_custom_call_p, _custom_call_lowering)
