"""Lets a policy of `jax.checkpoint` see a kernel as the operation of lax that it replaces."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Recompute
from jax.extend.core import Var

from jax_blocked._nn.convolutions import Conv, InputGradient
from jax_blocked._nn.stages import leading_shape


def split_by_policy(
    policy: Callable[..., Any], unknown: Sequence[bool], staged: Sequence[bool], equation: Any
) -> tuple[Any, Any, list[bool], list[bool], list[Any]]:
    """Gives the equation for the forward pass and for the backward pass, or None for either; which
    results are unknown, and which the backward pass computes; and what that needs to be saved."""
    yes, no = ([flag] * len(equation.outvars) for flag in (True, False))
    needed = [x for x, has in zip(equation.invars, staged) if isinstance(x, Var) and not has]
    if any(unknown):
        return None, equation, yes, yes, needed
    seen = _as_lax(equation)
    case = policy(seen.primitive, *(x.aval for x in seen.invars), **seen.params)
    if case and not isinstance(case, type(Recompute)):  # For a CPU, to offload is to save.
        return equation, None, no, no, []
    return equation, equation, no, yes, needed


def _as_lax(equation: Any) -> Any:
    stages, x = equation.params["stages"], equation.invars[0].aval
    ops = (
        op.of if isinstance(op := stage.op, InputGradient) and op.of.is_dense_layer else op
        for stage in stages
    )
    conv = next((op for op in reversed(list(ops)) if isinstance(op, Conv)), None)
    if conv is None:
        return equation
    return jax.make_jaxpr(lambda: conv.on_zeros(leading_shape(stages, x), x.dtype))().eqns[-1]
