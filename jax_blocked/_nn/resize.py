"""Resizing: along each axis, every position of the result is a weighted sum of the input's."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blocked._array.tensor import accumulator
from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Dim
from jax_blocked._nn.image import Slot, image_form, image_slot
from jax_blocked._nn.operation import Apply, Flags, Kind, Operation
from jax_blocked._xla.blocking import zero_padding
from jax_blocked._xla.primitive import Arrays


@dataclasses.dataclass(frozen=True)
class Samples:
    """Term i adds `weights[i]` times position `sources[i]` to `targets[i]`. The targets rise."""

    source_size: int
    size: int
    targets: tuple[int, ...] = dataclasses.field(repr=False)
    sources: tuple[int, ...] = dataclasses.field(repr=False)
    weights: tuple[float, ...] = dataclasses.field(repr=False)

    @staticmethod
    def of(source_size: int, size: int, targets: Any, sources: Any, weights: Any) -> Samples:
        """From terms in any order. Those of weight 0 are dropped."""
        kept = np.flatnonzero(weights)
        kept = kept[np.argsort(np.ravel(targets)[kept], kind="stable")]
        columns = (tuple(np.ravel(column)[kept].tolist()) for column in (targets, sources, weights))
        return Samples(source_size, size, *columns)

    @property
    def adjoint(self) -> Samples:
        return Samples.of(self.size, self.source_size, self.sources, self.targets, self.weights)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """For run-time sizes: the weights are an operand of `(size, source_size)`, mostly zeros."""

    source_size: Dim
    size: Dim
    is_identity: bool = False  # It then needs no operand.

    @property
    def adjoint(self) -> Matrix:
        return Matrix(self.size, self.source_size, self.is_identity)


def unchanged(size: Dim) -> Samples | Matrix:
    if not isinstance(size, int):
        return Matrix(size, size, is_identity=True)
    return Samples.of(size, size, np.arange(size), np.arange(size), np.ones(size))


def takes_operand(axis: Samples | Matrix) -> bool:
    return isinstance(axis, Matrix) and not axis.is_identity


@dataclasses.dataclass(frozen=True)
class Resample(Operation):
    kind = Kind.resize
    linear_in = (0,)

    axes: tuple[Samples | Matrix, ...]
    channels: Dim

    @property
    def source(self) -> Form:
        return image_form(tuple(axis.source_size for axis in self.axes), self.channels)

    @property
    def results(self) -> tuple[Slot, ...]:
        return (image_slot(image_form(tuple(axis.size for axis in self.axes), self.channels)),)

    @property
    def operands(self) -> tuple[Slot, ...]:
        matrices = (
            Slot((axis.size, axis.source_size)) for axis in self.axes if takes_operand(axis)
        )
        return image_slot(self.source), *matrices

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        listed = [axis for axis in self.axes if isinstance(axis, Samples)]
        counts = (np.bincount(np.array(axis.targets, int), minlength=axis.size) for axis in listed)
        weights = np.array([weight for axis in listed for weight in axis.weights], np.float32)
        matrices = [isinstance(axis, Matrix) + takes_operand(axis) for axis in self.axes]
        return {
            "rank": [len(self.axes)],
            "channels": [self.channels, self.channels, 1],
            "counts": [count for each in counts for count in each.tolist()],
            "sources": [source for axis in listed for source in axis.sources],
            "weights": weights.view(np.uint32).tolist(),
            **({"matrices": matrices} if any(matrices) else {}),
        }

    def reference(self, *operands: Any) -> Arrays:
        x, matrices = operands[0], iter(operands[1:])
        y = zero_padding(x, self.source).astype(accumulator(x.dtype))
        for axis, samples in enumerate(self.axes, 2):
            y = jnp.moveaxis(y, axis, 0)
            if isinstance(samples, Samples):
                targets, sources = (
                    np.array(at, np.int32) for at in (samples.targets, samples.sources)
                )
                weights = np.array(samples.weights, y.dtype).reshape(-1, *[1] * (y.ndim - 1))
                y = jax.ops.segment_sum(y[sources] * weights, targets, samples.size, True)
            elif takes_operand(samples):
                matrix = jnp.expand_dims(next(matrices), range(2, y.ndim + 1))
                y = (matrix * jnp.where(matrix != 0, y[None], 0)).sum(1)
            y = jnp.moveaxis(y, 0, axis)
        return [y.astype(x.dtype)]

    def pullback(self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
        if any(wanted[1:]):
            return None
        adjoint = Resample(tuple(axis.adjoint for axis in self.axes), self.channels)
        return *apply(adjoint, *cotangents, *(matrix.T for matrix in saved[1:])), *saved[1:]
