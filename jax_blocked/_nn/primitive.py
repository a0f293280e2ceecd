"""One primitive for every list of stages, with each transformation rule written once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, partial_eval

from jax_blocked._nn import derivatives
from jax_blocked._nn.checkpoint import split_by_policy
from jax_blocked._nn.derivatives import Pullback, Tangent
from jax_blocked._nn.image import mapped
from jax_blocked._nn.lowering import lower
from jax_blocked._nn.norms import Moments
from jax_blocked._nn.operation import varying
from jax_blocked._nn.pool import MaxPool
from jax_blocked._nn.stages import (
    Stage,
    Stages,
    image_dtypes,
    leading_shape,
    operand_slots,
    typed_slots,
)
from jax_blocked._xla.nan_checks import checked
from jax_blocked._xla.portable import is_portable
from jax_blocked._xla.primitive import (
    Arrays,
    Site,
    chosen,
    define_primitive,
    mapped_axis_first,
    substituted,
)
from jax_blocked._xla.sharding import align, result_aval


def run(stages: Stages, *operands: jax.Array) -> Arrays:
    return _bind(stages, *operands, portable=is_portable())


def _bind(stages: Stages, *operands: jax.Array, portable: bool, batch_ndim: int = 0) -> Arrays:
    ndim = len(leading_shape(stages, operands[0]))
    slots = typed_slots(stages, operands[0].dtype)
    shared = [ndim if slot.by_example else batch_ndim for slot, _ in slots]
    typed = [_as_type(x, slot.dtype(images)) for x, (slot, images) in zip(operands, slots)]
    aligned = align(typed, ndim, shared=shared)
    results = stages_p.bind(*aligned, stages=stages, portable=portable, batch_ndim=batch_ndim)
    return list(map(checked, results)) if _is_checked(stages) else results


def _as_type(x: Any, dtype: Any) -> Any:
    return x if x is None or x.dtype == dtype else x.astype(dtype)


def _is_checked(stages: Stages) -> bool:
    """Whether a NaN anywhere in their results is one for `checkify` to report."""
    match stages[-1]:
        case Stage(Tangent(of)):
            return _is_checked(of)
        case Stage(Pullback(of)):
            return _is_checked((of,))
        case Stage(MaxPool(), ()) | Stage(Moments()):  # These pass on what they are given.
            return len(stages) > 1
    return not stages[-1].ragged and not stages[-1].gives_integers


def _pushforward(stages: Stages, portable: bool, batch_ndim: int) -> Callable[..., Arrays] | None:
    """A tangent as a function of other stages, if it is one."""
    if not isinstance(op := stages[0].op, Tangent) or not op.has_pushforward:
        return None
    apply = functools.partial(_bind, portable=portable)
    return mapped(functools.partial(op.pushforward, apply), batch_ndim)


def _abstract_eval(avals: Sequence[Any], *, stages: Stages, batch_ndim: int) -> list[Any]:
    leading, first = leading_shape(stages, avals[0]), avals[0].update(weak_type=False)
    slots, images = stages[-1].results, image_dtypes(stages, first.dtype)[-1]
    prefixes = (leading if slot.by_example else leading[:batch_ndim] for slot in slots)
    return [
        result_aval(first.update(dtype=jnp.dtype(slot.dtype(images))), p + slot.shape, len(p))
        for p, slot in zip(prefixes, slots)
    ]


def _jvp(primals: Arrays, tangents: Any, *, stages: Stages, **params: Any) -> tuple[Arrays, Any]:
    given = [None if type(t) is ad.Zero or t.dtype == jax.dtypes.float0 else t for t in tangents]
    moving = [tangent is not None for tangent in given]
    if any(moving) and (function := _pushforward(stages, **params)):
        function = varying(function, primals, moving)
        return jax.jvp(function, chosen(primals, moving), chosen(given, moving))
    bind: Any = functools.partial(_bind, **params)
    table = primals[-1:] if stages[0].ragged else []
    results, changes, rest = primals[:1], given[:1], zip(primals[1:], given[1:])
    for group in derivatives.differentiable(stages):
        taken = [next(rest) for _ in operand_slots(group)[1 + len(table) :]]
        operands = [*results, *(x for x, _ in taken), *table]
        changes = [*changes, *(tangent for _, tangent in taken), *[None] * len(table)]
        results = bind(group, *operands)
        saved = [*operands, *results] if derivatives.keeps_results(group) else operands
        if group[-1].gives_integers:
            changes = [None]
        else:
            changes = list(derivatives.tangent_of(bind, group, saved, changes))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [zero if change is None else change for change, zero in zip(changes, zeros)]


def _transpose(
    cotangents: Arrays, operands: Any, *, stages: Stages, portable: bool, batch_ndim: int
) -> list[Any]:
    bind, op = functools.partial(_bind, portable=portable), stages[0].op
    if isinstance(op, Tangent):

        def pullback(saved: Arrays, cotangents: Arrays) -> Arrays:
            found = derivatives.pullback(bind, op.of, saved, cotangents, op.moving)
            tangents = operands[len(op.saved) :]
            avals = (x.aval if ad.is_undefined_primal(x) else x for x in tangents)
            return [_as_type(x, aval.dtype) for x, aval in zip(chosen(found, op.moving), avals)]

        saved = operands[: len(op.saved)]
        return [*[None] * len(saved), *mapped(pullback, batch_ndim)(saved, cotangents)]
    unknown = list(map(ad.is_undefined_primal, operands))
    if not derivatives.is_linear(stages, unknown):
        raise TypeError(
            "this jax_blocked.nn operation is not linear, so it has no transpose; use jax.vjp"
        )
    linear = varying(functools.partial(bind, stages, batch_ndim=batch_ndim), operands, unknown)
    zeros = (ad.instantiate_zeros(ad.Zero(x.aval)) for x in chosen(operands, unknown))
    return substituted(
        [None] * len(operands), unknown, jax.vjp(linear, *zeros)[1](list(cotangents))
    )


def _batch(
    axis_data: Any, operands: Arrays, axes: Any, *, stages: Stages, portable: bool, batch_ndim: int
) -> tuple[Arrays, int | None]:
    first, slots = functools.partial(mapped_axis_first, axis_data), operand_slots(stages)
    changing = chosen(slots, [axis is not None for axis in axes])
    position: int | None
    if not changing:
        position = None
    elif all(slot.by_example for slot in changing + stages[-1].op.results):
        position = batch_ndim  # More examples for the same parameters.
        operands = [
            jnp.moveaxis(first(operand, axis), 0, position) if slot.by_example else operand
            for operand, axis, slot in zip(operands, axes, slots)
        ]
    else:
        position, batch_ndim, operands = 0, batch_ndim + 1, list(map(first, operands, axes))
    return _bind(stages, *operands, portable=portable, batch_ndim=batch_ndim), position


def _lower(site: Site, operands: Arrays, *, stages: Stages, batch_ndim: int) -> Arrays:
    if site.native and (function := _pushforward(stages, False, batch_ndim)):
        return function(*operands)
    return lower(site, operands, stages, batch_ndim)


stages_p = define_primitive(
    "blocked_nn",
    abstract_eval=_abstract_eval,
    lower=_lower,
    batch=_batch,
    jvp=_jvp,
    transpose=_transpose,
)
partial_eval.partial_eval_jaxpr_custom_rules[stages_p] = split_by_policy
