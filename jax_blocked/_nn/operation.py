"""What a stage computes before its post-ops."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax

from jax_blocked._layout.form import Form
from jax_blocked._nn.image import Slot, image_slot
from jax_blocked._xla.primitive import Arrays, chosen, substituted

# `(operation, *operands, post_ops=...)`. It runs as the stage that is being differentiated does.
Apply = Callable[..., Arrays]
Flags = tuple[bool, ...]

# In the order of their codes in docs/format.md.
Kind = enum.IntEnum(
    "Kind",
    "conv conv_input_gradient conv_kernel_gradient max_pool max_pool_gradient avg_pool "
    "avg_pool_gradient resize shuffle normalize moments normalize_gradient layer_norm "
    "layer_norm_gradient attention attention_gradient",
    start=0,
)


class Operation(abc.ABC):
    """Subclasses are frozen dataclasses. The first operand is an activation."""

    kind: ClassVar[Kind | None] = None  # Without one, it has no kernel.
    linear_in: ClassVar[tuple[int, ...]] = ()  # Of these operands, each taken alone.
    widens: ClassVar[bool] = False  # Whether its reference needs narrow images in f32.

    @property
    @abc.abstractmethod
    def operands(self) -> tuple[Slot, ...]: ...

    @property
    @abc.abstractmethod
    def results(self) -> tuple[Slot, ...]: ...

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        """Of its record, as docs/format.md lists them."""
        return {}

    @abc.abstractmethod
    def reference(self, *operands: Any) -> Arrays:
        """The results in `jax.numpy`, for no batch axis and one example axis."""

    def pullback(self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: Flags) -> Any:
        """A cotangent for each wanted operand, and anything for the others.

        This one gives None, for the derivative of the reference.
        """
        return None


class PixelOperation(Operation):
    """From an image of `form` to another."""

    widens = True

    form: Form

    @property
    def operands(self) -> tuple[Slot, ...]:
        return (image_slot(self.form),)

    @property
    def results(self) -> tuple[Slot, ...]:
        return (image_slot(self.form),)

    @property
    def fields(self) -> dict[str, Sequence[Any]]:
        return {"rank": [self.form.ndim - 1], "channels": [*self.form.shape[-1:] * 2, 1]}


def varying(function: Callable[..., Arrays], operands: Sequence[Any], flags: Sequence[bool]) -> Any:
    """It as a function of the flagged operands."""
    return lambda *changed: list(function(*substituted(operands, flags, changed)))


def pulled_back(function: Any, operands: Arrays, cotangents: Arrays, wanted: Flags) -> Arrays:
    pullback = jax.vjp(varying(function, operands, wanted), *chosen(operands, wanted))[1]
    return pullback(list(cotangents))
