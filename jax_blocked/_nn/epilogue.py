"""What a kernel applies to its sums before it stores them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_blocked._layout.form import Form
from jax_blocked._nn.image import along_channels, channel_slot, image_slot
from jax_blocked._nn.operation import Slot
from jax_blocked._xla.blocking import zero_padding

# In the order of their codes in docs/format.md.
_FUNCTIONS: dict[str | None, Callable[..., jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "hard_swish": jax.nn.hard_swish,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
}
_PUBLIC = [name for name in _FUNCTIONS if name != "exact_gelu"]


def float_bits(value: float) -> int:
    """How an attribute holds a float."""
    return int(np.float32(value).view(np.uint32))


@dataclasses.dataclass(frozen=True)
class Activation:
    name: str | None = None
    slope: float = 0.01  # Of a leaky relu.

    @property
    def shows_in_result(self) -> bool:
        """Whether its derivative at its result is the one at its argument."""
        return self.name in (None, "relu", "relu6")

    def __call__(self, x: jax.Array) -> jax.Array:
        function = _FUNCTIONS[self.name]
        return function(x, self.slope) if self.name == "leaky_relu" else function(x)


NO_ACTIVATION = Activation()


def as_activation(name: Any, operation: str) -> Activation:
    clean = name.strip().lower() if isinstance(name, str) else name
    if not isinstance(clean, str | None) or clean not in _PUBLIC:
        raise TypeError(
            f"{operation}: activation must be one of {', '.join(map(repr, _PUBLIC))}, "
            f"got {name!r}. Apply any other with .map(fn)."
        )
    return Activation(clean)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`activation(sums * scale + bias + residual)`. The flags say which of those are operands."""

    scale: bool = False
    bias: bool = False
    residual: bool = False
    activation: Activation = NO_ACTIVATION

    @staticmethod
    def of(
        scale: Any = None,
        bias: Any = None,
        residual: Any = None,
        activation: Activation = NO_ACTIVATION,
    ) -> tuple[Epilogue, list[Any]]:
        """The epilogue that has these, and its operands."""
        epilogue = Epilogue(scale is not None, bias is not None, residual is not None, activation)
        return epilogue, epilogue.chosen(scale, bias, residual)

    @property
    def flags(self) -> tuple[bool, bool, bool]:
        return self.scale, self.bias, self.residual

    @property
    def encoded(self) -> tuple[int, ...]:
        code = list(_FUNCTIONS).index(self.activation.name)
        return (*map(int, self.flags), code, float_bits(self.activation.slope))

    def chosen(self, scale: Any, bias: Any, residual: Any) -> list[Any]:
        return [item for item, flag in zip((scale, bias, residual), self.flags) if flag]

    def named(self, *operands: Any) -> list[Any]:
        """The scale, the bias and the residual, with None for those that it lacks."""
        rest = iter(operands)
        return [next(rest) if flag else None for flag in self.flags]

    def slots(self, form: Form) -> tuple[Slot, ...]:
        return tuple(self.chosen(channel_slot(form), channel_slot(form), image_slot(form)))

    def reference(self, sums: jax.Array, form: Form, *operands: Any) -> jax.Array:
        """The sums must have zeros in their padding."""
        scale, bias, residual = self.named(*operands)
        if self.scale:
            sums = sums * along_channels(scale, form)
        if self.bias:
            sums = sums + along_channels(bias, form)
        if self.residual:
            sums = sums + zero_padding(residual, form)
        y = self.activation(sums)
        return y if self.activation.shows_in_result else zero_padding(y, form)
