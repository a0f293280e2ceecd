"""What a kernel applies to its sums before it stores them: a list of post-ops."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_blocked._layout.form import Form
from jax_blocked._nn.image import Slot, along_channels, image_slot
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
    "round": lambda x: jnp.where(jnp.isnan(x), 0, jnp.round(x)),
    "rint": jnp.round,
}
_KINDS = "add", "subtract", "multiply", "activate", "divide", "clip"
_ARITHMETIC = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
MOST_POST_OPS = 16
_PUBLIC = [name for name in _FUNCTIONS if name not in ("exact_gelu", "round", "rint")]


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

    @property
    def encoded(self) -> tuple[int, int, int]:
        return _KINDS.index("activate"), list(_FUNCTIONS).index(self.name), float_bits(self.slope)

    def __call__(self, x: jax.Array) -> jax.Array:
        function = _FUNCTIONS[self.name]
        return function(x, self.slope) if self.name == "leaky_relu" else function(x)


@dataclasses.dataclass(frozen=True)
class Clip(Activation):
    """The last post-op of an 8-bit result. Its bounds lie around 0."""

    name: str = "clip"
    low: int = 0
    high: int = 0

    @property
    def encoded(self) -> tuple[int, int, int]:
        return _KINDS.index("clip"), self.low, self.high

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, self.low, self.high)


NO_ACTIVATION, ROUND, RINT = Activation(), Activation("round"), Activation("rint")


def as_activation(name: Any, operation: str) -> Activation:
    clean = name.strip().lower() if isinstance(name, str) else name
    if not isinstance(clean, str | None) or clean not in _PUBLIC:
        raise TypeError(
            f"{operation}: activation must be one of {', '.join(map(repr, _PUBLIC))}, "
            f"got {name!r}. Apply any other with .map(fn)."
        )
    return Activation(clean)


class By(enum.IntEnum):
    """What an operand has a value for: each channel, element, channel of an example, or pixel. Or
    it is one value.

    Only the identity and a convolution of integers take the last three.
    """

    CHANNEL, ELEMENT, EXAMPLE, PIXEL, SCALAR = range(5)


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    name: str
    by: By = By.CHANNEL
    repeats: bool = False  # A scale after a scale. A gradient takes their product.

    @property
    def encoded(self) -> tuple[int, int, int]:
        return _KINDS.index(self.name), self.by, 0


PostOp = Arithmetic | Activation
_VECTORS = By.CHANNEL, By.EXAMPLE
CENTER, SCALE, BIAS = Arithmetic("subtract"), Arithmetic("multiply"), Arithmetic("add")
RESIDUAL, RESCALE = Arithmetic("add", By.ELEMENT), Arithmetic("multiply", repeats=True)


class PostOps(tuple[PostOp, ...]):
    """In the order in which they apply. Each but an activation takes an operand."""

    @staticmethod
    def of(
        center: Any = None,
        scale: Any = None,
        bias: Any = None,
        residual: Any = None,
        activation: Activation = NO_ACTIVATION,
    ) -> tuple[PostOps, list[Any]]:
        """`activation((sums - center) * scale + bias + residual)`, and its operands."""
        given = zip(NORMALIZATION, (center, scale, bias, residual))
        taken = {op: operand for op, operand in given if operand is not None}
        return PostOps((*taken, *[activation] * bool(activation.name))), list(taken.values())

    @property
    def arithmetic(self) -> tuple[Arithmetic, ...]:
        return tuple(op for op in self if isinstance(op, Arithmetic))

    @property
    def takes_image(self) -> bool:
        return any(op.by == By.ELEMENT for op in self.arithmetic)

    @property
    def has_only_vectors(self) -> bool:
        return all(op.by in _VECTORS for op in self.arithmetic)

    @property
    def activation(self) -> Activation:
        """The one that it ends with."""
        return self[-1] if self and isinstance(self[-1], Activation) else NO_ACTIVATION

    @property
    def is_affine(self) -> bool:
        return self.arithmetic == self

    @property
    def encoded(self) -> tuple[int, ...]:
        return tuple(itertools.chain(*(op.encoded for op in self)))

    def with_vectors(self, by: By = By.CHANNEL) -> PostOps:
        """With that for each vector."""
        return PostOps(
            dataclasses.replace(op, by=by)
            if isinstance(op, Arithmetic) and op.by in _VECTORS
            else op
            for op in self
        )

    @property
    def is_normalization(self) -> bool:
        return self.with_vectors().follows(CENTER, SCALE, RESCALE, BIAS, RESIDUAL)

    def follows(self, *order: PostOp) -> bool:
        """Whether it has only some of these, in this order, and then perhaps an activation."""
        left = iter(order)
        return all(op in left for op in self[: len(self) - bool(self.activation.name)])

    def named(self, operands: Sequence[Any], *order: PostOp) -> list[Any]:
        """Its operand for each of an order that it follows, or None."""
        given: dict[PostOp, Any] = dict(zip(self.arithmetic, operands, strict=True))
        return [given.get(op) for op in order]

    def cut(self, index: int) -> tuple[PostOps, PostOps]:
        return PostOps(self[:index]), PostOps(self[index:])

    def slots(self, form: Form) -> tuple[Slot, ...]:
        def slot(by: By) -> Slot:
            if by in (By.ELEMENT, By.SCALAR):
                return image_slot(form) if by == By.ELEMENT else Slot(())
            return Slot(form.shape[:-1] if by == By.PIXEL else form.shape[-1:], by != By.CHANNEL)

        return tuple(slot(op.by) for op in self.arithmetic)

    def reference(self, sums: jax.Array, form: Form, *operands: Any) -> jax.Array:
        """The sums must have zeros in their padding."""
        rest = iter(operands)
        for op in self:
            if isinstance(op, Activation):
                sums = op(sums) if op.shows_in_result else zero_padding(op(sums), form)
                continue
            x = next(rest)
            if op.by == By.PIXEL:
                x = x[:, None, ..., None]
            elif op.by != By.SCALAR:
                x = (zero_padding if op.by == By.ELEMENT else along_channels)(x, form)
            sums = _ARITHMETIC[op.name](sums, x[:, 0] if op.by == By.EXAMPLE else x)
            if op.by in (By.PIXEL, By.SCALAR) or op.name == "divide":
                sums = zero_padding(sums, form)
        return sums


NO_POST_OPS = PostOps()
# With an activation after them, these are what one pass takes the gradient of.
NORMALIZATION = PostOps((CENTER, SCALE, BIAS, RESIDUAL))
