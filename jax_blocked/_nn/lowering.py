"""Lowers stages to custom calls where they have kernels, and otherwise to their references."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.shapes import Shape
from jax_blocked._moves.convert import CONVERT_TARGET
from jax_blocked._moves.padding import CRASHING_RANK
from jax_blocked._nn.image import BYTE_DTYPES, NARROW_DTYPES, Slot, mapped
from jax_blocked._nn.integer_conv import IntegerConv
from jax_blocked._nn.packing import Product, pack, packing
from jax_blocked._nn.ragged import skipping_bad
from jax_blocked._nn.stages import (
    Stage,
    Stages,
    calls,
    image_dtypes,
    last_image,
    leading_shape,
    operand_slots,
    shared_out,
    typed_slots,
)
from jax_blocked._xla.custom_call import custom_call
from jax_blocked._xla.dispatch import LONG_CALL, of_long_call
from jax_blocked._xla.primitive import Arrays, Site, chosen

KERNEL_DTYPES = jnp.float32, *NARROW_DTYPES
_TARGET = "jax_blocked_stages_v3"
_LEAST_JOINED = 3


def lower(site: Site, operands: Arrays, stages: Stages, batch_ndim: int) -> Arrays:
    native = (
        site.native
        and (operands[0].dtype in KERNEL_DTYPES or isinstance(stages[0].op, IntegerConv))
        and all(
            x.dtype in (*KERNEL_DTYPES, *BYTE_DTYPES, jnp.int32, bool) and 0 not in x.shape
            for x in operands
        )
        and not (stages[0].ragged and stages[0].ragged.writes_all)
    )
    results = operands[:1]
    groups = calls(stages, operands[0].dtype) if native else [(s,) for s in stages]
    for group, rest in shared_out(groups, operands):
        if native and group[0].record:
            results = _lower_native([*results, *rest], group, batch_ndim, site.devices)
        else:
            results = _lower_reference([*results, *rest], group[0], batch_ndim, site.on_cpu)
    return results


def _lower_reference(operands: Arrays, stage: Stage, batch_ndim: int, on_cpu: bool) -> Arrays:
    leading = leading_shape((stage,), operands[0])
    batch, count = leading[:batch_ndim], math.prod(leading[batch_ndim:])
    # Further axes would take a stored image to the rank at which XLA's CPU sums crash.
    outer = (math.prod(batch),) if on_cpu and batch_ndim > 1 else batch
    operands = _reshaped(operands, stage.operands, outer, (count,))
    if on_cpu and outer and operands[0].ndim >= CRASHING_RANK:
        results = lax.map(lambda each: stage.reference(*each), operands)
    else:
        results = mapped(stage.reference, len(outer))(*operands)
    return _reshaped(results, stage.op.results, batch, leading[batch_ndim:])


def _reshaped(arrays: Arrays, slots: Sequence[Slot], batch: Shape, examples: Shape) -> Arrays:
    return [x.reshape(batch + examples * s.by_example + s.shape) for x, s in zip(arrays, slots)]


def _lower_native(operands: Arrays, stages: Stages, batch_ndim: int, devices: int) -> Arrays:
    leading, image, last = leading_shape(stages, operands[0]), operands[0], stages[-1]
    batch, examples = leading[:batch_ndim], leading[batch_ndim:]
    # XLA partitions a custom call only along axes that all its buffers have. So on several devices
    # the examples are cut into groups, each with a copy of the parameters and sums of its own.
    groups: Shape = ()
    count = math.prod(examples)
    if devices > 1 and examples and isinstance(count, int):
        groups = (*examples[:-1], math.gcd(examples[-1], devices))  # type: ignore[arg-type]
        count = examples[-1] // groups[-1]
    group_axes, outer = tuple(range(batch_ndim, batch_ndim + len(groups))), batch + groups

    def shape(slot: Slot) -> Shape:
        return outer + (count,) * slot.by_example + slot.shape

    def taken(x: jax.Array, slot: Slot) -> jax.Array:
        if not slot.by_example:
            kept = [axis for axis in range(len(shape(slot))) if axis not in group_axes]
            x = lax.broadcast_in_dim(x, shape(slot), kept)
        x = x.reshape(shape(slot))
        return skipping_bad(x) if last.ragged and x.dtype == jnp.int32 else x

    operands, dtypes = (
        list(map(taken, operands, operand_slots(stages))),
        image_dtypes(stages, image.dtype),
    )
    (stages, operands), dtype = _with_packed_kernels(stages, operands), dtypes[-1]
    operands = [
        _converted(x, slot.kernel_dtype(images), len(outer))
        for x, (slot, images) in zip(operands, typed_slots(stages, image.dtype))
    ]
    residual = operands[last_image(stages)] if last.in_place and last.can_overwrite else None
    operands, options = _with_joined_vectors(stages, operands, outer)
    results = custom_call(
        _TARGET,
        operands,
        [jax.ShapeDtypeStruct(shape(slot), slot.kernel_dtype(dtype)) for slot in last.written],
        batch_ndim=len(outer),
        overwritten=max((i for i, x in enumerate(operands) if x is residual), default=None),
        stages=[
            number
            for stage, images in zip(stages, dtypes)
            for number in stage.record_for(images) or ()
        ],
        **options,
        **({"ragged": len(last.ragged.shifts)} if last.ragged else {}),
    )
    if devices == 1 and _is_long(stages, leading):  # On several, XLA never runs it inline.
        results[0] = of_long_call(results[0])
    written = [
        _converted(x, slot.dtype(dtype), len(outer)).reshape(leading + slot.shape)
        if slot.by_example
        else _converted(x.sum(group_axes), slot.dtype(dtype), batch_ndim)
        for x, slot in zip(results, last.written)
    ]
    return [image] * last.op.results[0].is_passed_on + written


def _with_joined_vectors(
    stages: Stages, operands: Arrays, outer: Shape
) -> tuple[Arrays, dict[str, int]]:
    """XLA spends time on each constant in every run, and it folds a concatenation of them."""
    joins = [False]
    for stage in stages:
        own = len(stage.op.operands)
        joins += (i >= own and not s.by_example for i, s in enumerate(stage.operands) if i > 0)
    if sum(joins) < _LEAST_JOINED:
        return operands, {}
    vectors = [x if x.ndim > len(outer) else x[..., None] for x in chosen(operands, joins)]
    others = chosen(operands, [not flag for flag in joins])
    return [*others, lax.concatenate(vectors, len(outer))], {"joined": 1}


def _converted(x: jax.Array, dtype: Any, batch_ndim: int) -> jax.Array:
    if x.dtype == dtype or x.ndim - batch_ndim <= 2:
        return x.astype(dtype)
    # XLA's own conversion of large weights takes longer than many stages do.
    plain: dict[str, Any] = {"source": (0, 0), "target": (0, 0), "mode": 0}
    result = jax.ShapeDtypeStruct(x.shape, dtype)
    return custom_call(CONVERT_TARGET, [x], [result], batch_ndim=batch_ndim, **plain)[0]


def _with_packed_kernels(stages: Stages, operands: Arrays) -> tuple[Stages, Arrays]:
    """Each strip of a chain reads all weights again, and pairs and integers must be packed."""
    changed, taken, dtypes = [], [operands[0]], image_dtypes(stages, operands[0].dtype)
    for ((stage,), rest), dtype in zip(
        shared_out([(stage,) for stage in stages], operands), dtypes
    ):
        if isinstance(stage.op, Product) and not stage.op.packed:
            op = packing(stage.op, dtype)
            if (
                len(stages) > 1
                or isinstance(op, IntegerConv)
                or op.paired
                or getattr(op, "stored", None)
            ):
                stage, rest[0] = dataclasses.replace(stage, op=op), pack(rest[0], op)
        changed.append(stage)
        taken += rest
    return tuple(changed), taken


def _is_long(stages: Stages, leading: Shape) -> bool:
    """Roughly, each pixel meets each parameter, and an element's traffic costs as much as eight."""
    slots = operand_slots(stages) + stages[-1].written
    floats = [math.prod(slot.shape) for slot in slots]
    pixels = [math.prod(slot.shape[1:-1]) for slot in slots if slot.form]
    if not all(isinstance(count, int) for count in (*leading, *floats)):
        return True
    weights = sum(count for count, slot in zip(floats, slots) if not slot.by_example)
    work = min(pixels, default=1) * weights + 8 * (sum(floats) - weights)
    return math.prod(leading) * work >= LONG_CALL
