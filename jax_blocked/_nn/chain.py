"""Layers that run in one call, on strips of rows that stay in the cache."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax

from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.conv_operations import Conv
from jax_blocked._nn.epilogue import Epilogue
from jax_blocked._nn.fused import Finish, Fused, Fusible
from jax_blocked._nn.image import along_channels, image_slot
from jax_blocked._nn.operation import Apply, Operation, Slot, mapped
from jax_blocked._nn.pool import MaxPool
from jax_blocked._nn.window import Window
from jax_blocked._xla.blocking import block, unblock, zero_padding
from jax_blocked._xla.extension import tuning
from jax_blocked._xla.primitive import Arrays

_MOST_STAGES = 16


@dataclasses.dataclass(frozen=True)
class Shuffle(Fusible):
    """Of the channels, as a stage. It is never called alone but under differentiation."""

    target = "jax_blocked_chain_v1"
    is_multilinear = True

    form: Form
    groups: int

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.results

    @property
    def result(self) -> Form:
        return self.form

    def attributes_with(self, epilogue: Epilogue) -> dict[str, Any]:
        return Chain((Fused(self, epilogue),)).attributes

    def reference(self, *operands: Any) -> Arrays:
        x = unblock(operands[0], self.form)
        return [
            block(
                x.reshape(*x.shape[:-1], self.groups, -1).swapaxes(-1, -2).reshape(x.shape),
                self.form,
            )
        ]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        return apply(Shuffle(self.form, self.form.shape[-1] // self.groups), *cotangents)


@dataclasses.dataclass(frozen=True)
class Gate(Operation):
    """From `x` and a scale for each channel of each example, as squeeze-and-excite makes it."""

    target = Shuffle.target
    is_multilinear = True

    form: Form

    @property
    def operands(self) -> tuple[Slot, ...]:
        return image_slot(self.form), Slot(self.form.shape[-1:], True)

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.operands[:1]

    @property
    def attributes(self) -> dict[str, Any]:
        return Chain((self,)).attributes

    def reference(self, *operands: Any) -> Arrays:
        x, scale = operands
        return [zero_padding(x, self.form) * along_channels(scale, self.form)[:, 0]]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        one = functools.partial(
            Finish(self.form, Epilogue(scale=True)).pullback, apply, wanted=wanted
        )
        return mapped(one, saved[1].ndim - 1)(saved, cotangents)


def _core(stage: Operation) -> Operation:
    if isinstance(stage, Finish | Gate):
        return Shuffle(stage.form, 1)
    return stage.core if isinstance(stage, Fused) else stage


def _described(stage: Operation) -> tuple[int, Conv] | None:
    """Its kind as docs/format.md numbers it, and the convolution that has its shape."""
    core = _core(stage)
    if isinstance(core, Shuffle):
        *size, channels = core.form.shape
        return 3 if isinstance(stage, Gate) else 2, Conv(
            Window.pointwise(tuple(size)), channels, channels, core.groups
        )
    return (
        (0, core)
        if isinstance(core, Conv)
        else (1, core.windows)
        if isinstance(core, MaxPool)
        else None
    )


def _kernel_floats(stage: Operation) -> int:
    return math.prod(stage.operands[1].shape) if isinstance(_core(stage), Conv) else 0


def _is_stage(stage: Operation) -> bool:
    if not (described := _described(stage)):
        return False
    kind, conv = described
    window = conv.window
    if (
        window.rank != 2
        or set(window.input_dilation) != {1}
        or not all(isinstance(size, int) and size for size in window.size + window.result_size)
    ):
        return False
    return kind != 0 or (conv.gains_by_packing and not conv.may_be_winograd)


def gains_by_joining(stages: Sequence[Operation], stage: Operation) -> bool:
    """Whether the result of `stages`, which nothing else reads, should stay in the cache for it."""
    last, limits = stages[-1], tuning()
    if (
        len(stages) == _MOST_STAGES
        or not (_is_stage(last) and _is_stage(stage))
        or getattr(last, "epilogue", Epilogue()).residual
    ):
        return False
    floats, kernels = math.prod(last.results[0].shape), _kernel_floats(last) + _kernel_floats(stage)
    return (
        floats
        >= max(limits["chained_image_floats"], kernels * limits["chained_image_percent"] / 100)
        and sum(map(_kernel_floats, [*stages, stage])) <= limits["chained_kernel_floats"]
    )


@dataclasses.dataclass(frozen=True)
class Chain(Operation):
    """From the first stage's image, and then the other operands of each stage."""

    target = Shuffle.target

    stages: tuple[Operation, ...]
    origins: tuple[Any, ...] = dataclasses.field(
        default=(), compare=False, repr=False
    )  # For `explain`.

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.stages[0].operands[0], *itertools.chain(*(s.operands[1:] for s in self.stages))

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.stages[-1].results

    @property
    def attributes(self) -> dict[str, Any]:
        fields: list[int] = []
        for stage in self.stages:
            described = _described(stage)
            assert described
            kind, conv = described
            fields += kind, conv.inputs, conv.outputs, conv.groups, *conv.window.encoded
            fields += getattr(stage, "epilogue", Epilogue()).encoded
        return {"stages": fields}

    @property
    def steps(self) -> tuple[Operation, Operation]:
        *first, last = self.stages
        return Chain(tuple(first)) if len(first) > 1 else first[0], last

    @property
    def is_multilinear(self) -> bool:
        return all(stage.is_multilinear for stage in self.stages)

    def split(self, operands: Sequence[Any]) -> list[tuple[Operation, list[Any]]]:
        """Each stage with its operands, but for its image."""
        rest = iter(operands[1:])
        return [(stage, [next(rest) for _ in stage.operands[1:]]) for stage in self.stages]

    def call_operands(self, batch: Shape, *operands: jax.Array) -> Arrays:
        taken = [operands[0]]
        for stage, own in self.split(operands):
            if isinstance(core := _core(stage), Conv) and not core.blocked_kernel:
                own[0] = mapped(core.packed, len(batch))(own[0])
            taken += own
        return taken

    def reference(self, *operands: Any) -> Arrays:
        x = operands[0]
        for stage, own in self.split(operands):
            [x] = stage.reference(x, *own)
        return [x]
