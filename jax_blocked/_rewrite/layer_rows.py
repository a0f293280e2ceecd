"""How `explain` names a network operation."""

import re
from typing import Any

from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import ROW_MAJOR
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.conv_operations import Conv, InputGradient, KernelGradient
from jax_blocked._nn.fused import Finish, Fused
from jax_blocked._nn.operation import Operation
from jax_blocked._nn.pool import SumPool, SumPoolGradient
from jax_blocked._nn.resize import Resample

_NAMES: dict[type, str] = {
    InputGradient: "conv_input_gradient",
    KernelGradient: "conv_kernel_gradient",
    Finish: "normalize",
    Resample: "resize",
    SumPool: "avg_pool",
    SumPoolGradient: "avg_pool_gradient",
}


def describe_layer(
    op: Operation, first_shape: Shape
) -> tuple[str, tuple[str, ...], list[Form], list[Form]]:
    """Its name, what is fused into it, its first operand and its first result."""
    core = op.core if isinstance(op, Fused) else op
    name = _NAMES.get(type(core)) or re.sub("(?<=.)(?=[A-Z])", "_", type(core).__name__).lower()
    fused = ["pad"] * (isinstance(core, Conv) and core.took_padding)
    if epilogue := getattr(op, "epilogue", None):
        fused += *epilogue.chosen("scale", "bias", "residual"), epilogue.activation.name
    leading = first_shape[: len(first_shape) - len(op.operands[0].shape)]
    return (
        name,
        tuple(filter(None, fused)),
        *([_form(slots[0], leading)] for slots in (op.operands, op.results)),
    )  # type: ignore[return-value]


def _form(slot: Any, leading: Shape) -> Form:
    form = slot.form or Form(ROW_MAJOR, slot.shape)
    return Form(form.layout, leading * slot.is_activation + form.shape)
