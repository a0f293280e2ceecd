"""Arrays that are computed only once they are read, so that moves can still be merged."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax

from jax_blocked._array.tensor import Tensor
from jax_blocked._layout.form import Form
from jax_blocked._layout.layout import Layout
from jax_blocked._moves.movement import SameRank
from jax_blocked._moves.permute import permute
from jax_blocked._moves.pixel_shuffle import PixelShuffle
from jax_blocked._moves.reorder import reorder
from jax_blocked._moves.slice import Slice, plan_slice
from jax_blocked._rewrite.graph import Node


class Source(abc.ABC):
    form: Form  # In which it costs the least.
    dtype: Any
    is_clean = True  # Whether its padding is known to hold zeros.
    node: Node | None = None  # Whose source line it has.
    is_computed = False

    @abc.abstractmethod
    def compute(self) -> Tensor: ...

    @cached_property
    def tensor(self) -> Tensor:
        self.is_computed = True
        with self.located():
            return self.compute()

    @cached_property
    def moments(self) -> dict[Any, Any]:
        """The sums that have been taken of it."""
        return {}

    def into(self, layout: Layout) -> Tensor:
        return self.tensor if layout == self.form.layout else reorder(self.tensor, layout)

    def located(self) -> contextlib.AbstractContextManager[None]:
        return self.node.located() if self.node else contextlib.nullcontext()


class Ready(Source):
    def __init__(self, tensor: Tensor, is_clean: bool = False) -> None:
        self._tensor, self.form, self.dtype, self.is_clean = (
            tensor,
            tensor.form,
            tensor.data.dtype,
            is_clean,
        )

    def compute(self) -> Tensor:
        return self._tensor


class Moved(Source):
    """The result of a move that can read any layout and write any other."""

    def __init__(
        self,
        operand: Tensor,
        move: SameRank,
        shape: Sequence[Any],
        tables: Sequence[jax.Array] = (),
    ) -> None:
        self.operand, self.move, self.tables = operand, move, tables
        self.form, self.dtype = (
            Form(operand.form.layout, tuple(shape)),
            move.result_dtype(operand.data.dtype),
        )

    def compute(self) -> Tensor:
        return self._write(self.form)

    def into(self, layout: Layout) -> Tensor:
        if layout == self.form.layout or self.is_computed:
            return super().into(layout)
        with self.located():
            return self._write(Form(layout, self.form.shape))

    def _write(self, target: Form) -> Tensor:
        source, move = self.operand.form, self.move
        if isinstance(move, Slice):
            move = plan_slice(source, target, move.ranges)
        else:
            first = min(
                source.batch_ndim,
                target.batch_ndim,
                source.ndim - 3 * isinstance(move, PixelShuffle),
            )
            move = dataclasses.replace(
                move, source=source.trailing(first), target=target.trailing(first)
            )  # type: ignore[type-var]
        return Tensor(move(self.operand.data, *self.tables)[0], target)


class Joined(Source):
    """Parts of one layout, concatenated along `axis` and then shuffled."""

    def __init__(self, parts: list[Tensor], axis: int, groups: int = 1) -> None:
        self.parts, self.axis, self.groups, self.dtype = parts, axis, groups, parts[0].data.dtype
        self.form = parts[0].form.resized(axis, sum(part.form.shape[axis] for part in parts))

    def compute(self) -> Tensor:
        return self.cut([self.form.shape[self.axis]])[0]

    def cut(self, sizes: Sequence[Any]) -> list[Tensor]:
        return permute(self.parts, self.axis, tuple(sizes), self.groups)


class Cut:
    """The parts of a `Joined`, which one pass makes together."""

    def __init__(self, whole: Joined, sizes: Sequence[Any]) -> None:
        self.whole, self.sizes = whole, sizes

    @cached_property
    def tensors(self) -> list[Tensor]:
        return self.whole.cut(self.sizes)


class Part(Source):
    def __init__(self, cut: Cut, index: int) -> None:
        self.cut, self.index, self.dtype = cut, index, cut.whole.dtype
        self.form = cut.whole.form.resized(cut.whole.axis, cut.sizes[index])

    def compute(self) -> Tensor:
        return self.cut.tensors[self.index]
