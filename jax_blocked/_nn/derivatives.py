"""The derivatives of stages.

A stage is first cut into steps whose gradients have kernels. Where a cheap step comes before a
window, the gradient makes its result again instead of saving it, which halves what most networks
keep for their backward pass.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_blocked._layout.form import Form
from jax_blocked._nn.convolutions import Conv
from jax_blocked._nn.image import Slot, along_channels, mapped
from jax_blocked._nn.norms import (
    Identity,
    LayerNorm,
    LayerNormGradient,
    Moments,
    PostOpGradient,
    Sums,
)
from jax_blocked._nn.operation import Apply, Flags, Operation, pulled_back, varying
from jax_blocked._nn.pool import MaxPool
from jax_blocked._nn.post_ops import (
    BIAS,
    NO_POST_OPS,
    NORMALIZATION,
    RESCALE,
    RESIDUAL,
    SCALE,
    By,
    PostOps,
)
from jax_blocked._nn.stages import Stage, Stages, leading_shape, operand_slots
from jax_blocked._xla.after import true_after
from jax_blocked._xla.blocking import zero_padding
from jax_blocked._xla.primitive import Arrays, chosen, substituted

# Runs stages, with the lowering of those that are being differentiated.
Run = Callable[..., Arrays]


def steps(stage: Stage) -> list[Stage]:
    op, post_ops = stage.op, stage.post_ops
    if stage.gives_integers:
        return [stage]
    if stage.dtype is not None and post_ops:  # Sums of integers have no derivative.
        rest = dataclasses.replace(stage, op=Identity(op.results[0].form), dtype=None)
        return [dataclasses.replace(stage, post_ops=NO_POST_OPS), *steps(rest)]
    cuts = [post_ops.cut(index) for index in range(len(post_ops))]
    if isinstance(op, LayerNorm):  # It keeps its scale and bias, so that it rounds once.
        heads = [*(first for first, _ in cuts), post_ops]
        kept = sum(head.is_affine and head.follows(SCALE, BIAS) for head in heads) - 1
        cuts = cuts[kept:]
    elif post_ops.follows(BIAS, RESIDUAL) and post_ops.activation.shows_in_result:
        cuts = []  # Only such an activation has a gradient without the sums.
    if not cuts:
        return [stage]
    # The longest end that is a normalization, or else the last post-op.
    first, last = next((cut for cut in cuts if cut[1].is_normalization), cuts[-1])
    before = steps(dataclasses.replace(stage, post_ops=first))
    end = dataclasses.replace(stage, op=Identity(op.results[0].form), post_ops=last)
    return [end] if isinstance(op, Identity) and not first else [*before, end]


def is_remade(step: Stage, reader: Stage) -> bool:
    is_cheap = isinstance(step.op, Identity) and step.post_ops.has_only_vectors
    return is_cheap and isinstance(reader.op, Conv | MaxPool)


def differentiable(stages: Stages) -> list[Stages]:
    """Their steps, each alone or after one that is remade for it."""
    groups: list[Stages] = []
    for step in (step for stage in stages for step in steps(stage)):
        joins = groups and is_remade(groups[-1][-1], step)
        groups.append((*groups.pop(), step) if joins else (step,))
    return groups


def is_linear(stages: Stages, unknown: Sequence[bool]) -> bool:
    """Whether a linear program may hold them, as that of a custom derivative does."""
    rest, is_unknown = iter(unknown[1:]), unknown[0]
    for stage in stages:
        flags = [is_unknown, *(next(rest) for _ in stage.op.operands[1:])]
        # A gradient is linear in its cotangents, one of which may also stand in for an image.
        is_gradient = isinstance(stage.op, Pullback | PostOpGradient)
        if not is_gradient and not set(chosen(range(len(flags)), flags)) <= set(stage.op.linear_in):
            return False
        is_unknown = any(flags)
        for post_op in stage.post_ops:
            if post_op in stage.post_ops.arithmetic:
                is_unknown |= next(rest)
            elif is_unknown:
                return False
    return True


def keeps_results(stages: Stages) -> bool:
    """Whether their gradient needs the results, after the operands."""
    op, activation = stages[-1].op, stages[-1].post_ops.activation
    return isinstance(op, Moments) or bool(activation.name and not isinstance(op, Identity))


def reference(stages: Stages, *operands: Any) -> Arrays:
    results, rest = operands[:1], iter(operands[1:])
    for stage in stages:
        results = stage.reference(*results, *(next(rest) for _ in stage.operands[1:]))  # type: ignore[assignment]
    return results


@dataclasses.dataclass(frozen=True)
class Pullback(Operation):
    """From a stage's operands and its results' cotangents to the wanted operands' cotangents."""

    of: Stage
    wanted: Flags

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.of.operands + self.of.op.results

    @property
    def results(self) -> tuple[Slot, ...]:
        return chosen(self.of.operands, self.wanted)

    def reference(self, *operands: Any) -> Arrays:
        count = len(self.wanted)
        return pulled_back(self.of.reference, operands[:count], operands[count:], self.wanted)


@dataclasses.dataclass(frozen=True)
class Tangent(Operation):
    """From what stages save and the moving operands' tangents to their results' tangents.

    Reverse mode transposes it into `pullback`, and forward mode runs `pushforward`.
    """

    of: Stages
    moving: Flags

    @property
    def saved(self) -> tuple[Slot, ...]:
        return operand_slots(self.of) + (self.of[-1].op.results if keeps_results(self.of) else ())

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.saved + chosen(operand_slots(self.of), self.moving)

    @property
    def results(self) -> tuple[Slot, ...]:
        return tuple(slot._replace(is_passed_on=False) for slot in self.of[-1].op.results)

    @property
    def has_pushforward(self) -> bool:
        """Whether the kernels can give it."""
        stage = self.of[0]
        moving = [i for i, flag in enumerate(self.moving[: len(stage.op.operands)]) if flag]
        is_product = set(moving) <= set(stage.op.linear_in) and not isinstance(stage.op, Identity)
        is_whole = stage.post_ops.follows(BIAS, RESIDUAL) and not stage.ragged
        return len(self.of) > 1 or (is_product and is_whole)

    def pushforward(self, run: Run, *operands: Any) -> Arrays:
        saved = operands[: len(self.saved)]
        tangents = substituted([None] * len(self.moving), self.moving, operands[len(self.saved) :])
        if len(self.of) == 1:
            return _product_rule(run, self.of[0], saved, tangents)
        count = len(self.of[0].operands)
        [x] = run(self.of[:1], *saved[:count])
        [dx] = tangent_of(run, self.of[:1], saved[:count], tangents[:count])
        return tangent_of(run, self.of[1:], [x, *saved[count:]], [dx, *tangents[count:]])

    def reference(self, *operands: Any) -> Arrays:
        function = varying(functools.partial(reference, self.of), operands, self.moving)
        return jax.jvp(function, chosen(operands, self.moving), operands[len(self.saved) :])[1]


def tangent_of(run: Run, stages: Stages, saved: Arrays, tangents: Sequence[Any]) -> Any:
    """Of their results. None stands for zero, among the operands' too."""
    moving = tuple(tangent is not None for tangent in tangents)
    if not any(moving):
        return [None] * len(stages[-1].op.results)
    return run((Stage(Tangent(stages, moving)),), *saved, *chosen(tangents, moving))


def _product_rule(run: Run, stage: Stage, saved: Arrays, tangents: Sequence[Any]) -> Arrays:
    count = len(stage.op.operands)
    products = [
        run((Stage(stage.op),), *saved[:index], tangent, *saved[index + 1 : count])
        for index, tangent in enumerate(tangents[:count])
        if tangent is not None
    ]
    if not stage.post_ops:
        return [functools.reduce(lax.add, column) for column in zip(*products)]
    form = stage.op.results[0].form
    terms = [y for [y] in products] + [
        zero_padding(tangent, form) if slot.by_example else along_channels(tangent, form)[0]
        for tangent, slot in zip(tangents[count:], stage.operands[count:])
        if tangent is not None  # Of a bias or a residual.
    ]
    shape = leading_shape((stage,), saved[0]) + form.stored_shape
    dy = functools.reduce(jnp.add, (jnp.broadcast_to(term, shape) for term in terms))
    dy = dy.astype(saved[0].dtype)
    activation = stage.post_ops.activation
    return [jax.jvp(activation, [saved[-1]], [dy])[1] if activation.name else dy]


def pullback(run: Run, stages: Stages, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
    """A cotangent for each wanted operand of a group of steps, and anything for the others."""
    if len(stages) == 1:
        return _pull_step(run, stages[0], saved, cotangents, wanted)
    (cheap, reader), count = stages, len(stages[0].operands)
    awaited = cotangents[0][..., *(0,) * len(reader.op.results[0].shape)]
    x = _remade(run, cheap, saved[:count], awaited)
    needs = any(wanted[:count]), *wanted[count:]
    dx, *others = _pull_step(run, reader, [x, *saved[count:]], cotangents, needs)
    if not needs[0]:
        return *[None] * count, *others
    return *_pull_step(run, cheap, saved[:count], [dx], wanted[:count]), *others


def _remade(run: Run, step: Stage, operands: Arrays, awaited: jax.Array) -> jax.Array:
    """Its result, by a call that XLA can neither merge with the first nor run before `awaited`."""
    (x, *vectors), post_ops, channels = operands, step.post_ops, step.operands[0].form.shape[-1]
    if not vectors:
        post_ops, vectors = PostOps((SCALE, *post_ops)), [jnp.ones(channels, x.dtype)]
    # One flag for all examples would be a collective, before which XLA frees no cotangent.
    first = jnp.where(true_after(awaited)[..., None], vectors[0], 0)
    others = (jnp.broadcast_to(vector, first.shape) for vector in vectors[1:])
    return run((Stage(step.op, post_ops.with_vectors(By.EXAMPLE)),), x, first, *others)[0]


def _pull_step(run: Run, stage: Stage, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
    end = len(stage.operands)
    table = saved[end - 1 : end] if stage.ragged else ()

    def apply(op: Operation, *operands: jax.Array, post_ops: PostOps = NO_POST_OPS) -> Arrays:
        return run((Stage(op, post_ops, stage.ragged),), *operands, *table)

    without_table = [*saved[: end - len(table)], *saved[end:]]
    rule = {Identity: _pull_post_ops, LayerNorm: _pull_layer_norm}.get(type(stage.op), _pull_fused)
    found = rule(apply, stage, without_table, cotangents, wanted[: end - len(table)])
    if found is not None:
        return *found, *[None] * len(table)
    return substituted(
        wanted, wanted, run((Stage(Pullback(stage, wanted)),), *saved[:end], *cotangents)
    )


def _pull_fused(
    apply: Apply, stage: Stage, saved: Arrays, cotangents: Arrays, wanted: Flags
) -> Any:
    op, post_ops, count = stage.op, stage.post_ops, len(stage.op.operands)
    if not post_ops:
        return op.pullback(apply, saved, cotangents, wanted)
    form, [dy] = op.results[0].form, cotangents
    found: dict[Any, Any] = {}
    if post_ops.activation.name:
        dy, found = _normalization_cotangents(apply, form, PostOps(post_ops[-1:]), saved[-1:], dy)
        found[RESIDUAL] = dy
    else:
        wants_bias, wants_residual = post_ops.named(wanted[count:], BIAS, RESIDUAL)
        found[BIAS] = apply(Sums(form), dy)[0] if wants_bias else None
        found[RESIDUAL] = zero_padding(dy, form) if wants_residual else None
    first = [None] * count
    if any(wanted[:count]):
        first = op.pullback(apply, saved[:count], [dy], wanted[:count])
    return first and (*first, *(found[post_op] for post_op in post_ops.arithmetic))


def _pull_layer_norm(apply: Apply, stage: Stage, saved: Arrays, dys: Arrays, wanted: Flags) -> Any:
    assert isinstance(stage.op, LayerNorm)
    x, (scale, _) = saved[0], stage.post_ops.named(saved[1:], SCALE, BIAS)
    scale = jnp.ones(stage.op.form.shape[-1], x.dtype) if scale is None else scale
    dx, dscale, dbias = apply(LayerNormGradient(stage.op), x, *dys, scale)
    return dx, *(dscale if post_op == SCALE else dbias for post_op in stage.post_ops)


def _pull_post_ops(apply: Apply, stage: Stage, saved: Arrays, dys: Arrays, wanted: Flags) -> Any:
    form, post_ops, [dy] = stage.op.results[0].form, stage.post_ops.with_vectors(), dys
    if not post_ops.is_normalization:
        return None
    if RESCALE in post_ops:
        return _pull_two_scales(apply, stage, saved, dys, wanted)
    if post_ops.is_affine and not post_ops.named(wanted[1:], *NORMALIZATION)[1]:
        # Without the scale's gradient no image matters, so none is kept or made again.
        saved = [dy if slot.form else x for x, slot in zip(saved, stage.operands)]
    # Vectors for each example, which all or none of a stage's are, make each a problem of its own.
    depth = len(leading_shape((stage,), dy)) * (post_ops != stage.post_ops)

    def in_order(saved: Arrays, dy: jax.Array) -> Arrays:
        dx, found = _normalization_cotangents(apply, form, post_ops, saved, dy)
        return [dx, *(found[post_op] for post_op in post_ops.arithmetic)]

    return mapped(in_order, depth)(saved, dy)


def _pull_two_scales(apply: Apply, stage: Stage, saved: Arrays, dys: Arrays, wanted: Flags) -> Any:
    at = stage.post_ops.with_vectors().index(RESCALE)
    first, second = saved[at : at + 2]
    one = dataclasses.replace(
        stage, post_ops=PostOps(stage.post_ops[:at] + stage.post_ops[at + 1 :])
    )
    operands = [*saved[:at], first * second, *saved[at + 2 :]]
    needs = *wanted[:at], any(wanted[at : at + 2]), *wanted[at + 2 :]
    found = _pull_post_ops(apply, one, operands, dys, needs)
    return *found[:at], found[at] * second, found[at] * first, *found[at + 1 :]


def _normalization_cotangents(
    apply: Apply, form: Form, post_ops: PostOps, operands: Arrays, dy: jax.Array
) -> tuple[jax.Array, dict[Any, Any]]:
    """Of the sums, and for each post-op of a normalization, but a residual that it lacks."""
    zeros = jnp.zeros(form.shape[-1:], dy.dtype)
    *vectors, residual = post_ops.named(operands[1:], *NORMALIZATION)
    center, scale, bias = (
        y if x is None else x for x, y in zip(vectors, (zeros, zeros + 1, zeros))
    )
    whole, rest = PostOps.of(center, scale, bias, residual, post_ops.activation)
    dx, dscale, dbias, *dresidual = apply(PostOpGradient(form, whole), operands[0], dy, *rest)
    return dx, dict(zip(NORMALIZATION, (-scale * dbias, dscale, dbias, *dresidual)))
