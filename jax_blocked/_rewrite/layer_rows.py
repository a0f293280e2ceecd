"""How `explain` names network operations."""

import re
from typing import Any, NamedTuple

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.chain import Chain, Gate
from jax_blocked._nn.conv_operations import Conv, InputGradient, KernelGradient
from jax_blocked._nn.fused import Finish, Fused
from jax_blocked._nn.normalize import Observed
from jax_blocked._nn.operation import Operation
from jax_blocked._nn.pool import SumPool, SumPoolGradient
from jax_blocked._nn.resize import Resample

_NAMES: dict[type, str] = {
    InputGradient: "conv_input_gradient",
    KernelGradient: "conv_kernel_gradient",
    Finish: "normalize",
    Gate: "normalize",
    Observed: "moments",
    Resample: "resize",
    SumPool: "avg_pool",
    SumPoolGradient: "avg_pool_gradient",
}


class LayerRow(NamedTuple):
    name: str
    fused: tuple[str, ...]
    source: Form  # Of its first operand.
    results: list[Form]
    operands: slice  # Those of the equation that it reads.
    origin: Any  # Its source info, if that is not the equation's.


def layer_rows(op: Operation, first_shape: Shape) -> list[LayerRow]:
    """One for each stage, if it is a chain."""
    leading = first_shape[: len(first_shape) - len(op.operands[0].shape)]
    stages, origins = (op.stages, iter(op.origins)) if isinstance(op, Chain) else ((op,), iter(()))
    rows, start, stop = [], 0, 1
    for stage in stages:
        core = stage.core if isinstance(stage, Fused) else stage
        name = _NAMES.get(type(core)) or re.sub("(?<=.)(?=[A-Z])", "_", type(core).__name__).lower()
        source, *results = (_form(slot, leading) for slot in (stage.operands[0], *stage.results))
        results = results[isinstance(core, Observed) :]
        stop += len(stage.operands) - 1
        rows.append(
            LayerRow(
                name, _fused(stage, core), source, results, slice(start, stop), next(origins, None)
            )
        )
        start = stop
    return rows


def _fused(stage: Operation, core: Operation) -> tuple[str, ...]:
    names = ["pad"] * (isinstance(core, Conv) and core.took_padding) + ["scale"] * isinstance(
        core, Gate
    )
    if epilogue := getattr(stage, "epilogue", None):
        names += *epilogue.chosen("scale", "bias", "residual"), epilogue.activation.name
    return tuple(filter(None, names))


def _form(slot: Any, leading: Shape) -> Form:
    form = slot.form or Form(ROW_MAJOR, slot.shape)
    return Form(form.layout, leading * slot.is_activation + form.shape)
