"""An operation together with the epilogue that its kernel applies."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from jax_blocked._layout.form import Form
from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.epilogue import Epilogue
from jax_blocked._nn.image import image_slot
from jax_blocked._nn.normalize import Normalize, PixelOperation, Sums
from jax_blocked._nn.operation import Apply, Operation, Slot
from jax_blocked._xla.blocking import zero_padding
from jax_blocked._xla.primitive import Arrays


class Fusible(Operation):
    """Gives one image, and its custom call takes an epilogue's operands after its own."""

    @property
    @abc.abstractmethod
    def result(self) -> Form: ...

    @property
    def own_attributes(self) -> dict[str, Any]:
        return {}

    def attributes_with(self, epilogue: Epilogue) -> dict[str, Any]:
        return {**self.own_attributes, "epilogue": epilogue.encoded}

    @property
    def results(self) -> tuple[Slot, ...]:
        return (image_slot(self.result),)

    @property
    def attributes(self) -> dict[str, Any]:
        return self.attributes_with(Epilogue())

    def finished(self, *operands: jax.Array, **parts: Any) -> jax.Array:
        """The result, after the epilogue of `Epilogue.of(**parts)`."""
        epilogue, rest = Epilogue.of(**parts)
        rest = [operand.astype(operands[0].dtype) for operand in rest]
        return self.fused(epilogue)(*operands, *rest)[0]

    def fused(self, epilogue: Epilogue) -> Operation:
        return self if epilogue == Epilogue() else Fused(self, epilogue)


@dataclasses.dataclass(frozen=True)
class Fused(Operation):
    """From the operands of `core`, and then those of `epilogue`."""

    core: Fusible
    epilogue: Epilogue

    @property
    def target(self) -> str | None:  # type: ignore[override]
        return self.core.target

    @cached_property
    def operands(self) -> tuple[Slot, ...]:
        return self.core.operands + self.epilogue.slots(self.core.result)

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.core.results

    @property
    def attributes(self) -> dict[str, Any]:
        return self.core.attributes_with(self.epilogue)

    def call_shape(self, slot: Slot) -> Shape:
        return self.core.call_shape(slot)

    @property
    def steps(self) -> tuple[Operation, Operation] | None:
        if self.epilogue.scale or not self.epilogue.activation.shows_in_result:
            return self.core, Finish(
                self.core.result, self.epilogue
            )  # The gradient needs the sums.
        return None

    @property
    def is_multilinear(self) -> bool:
        return self.core.is_multilinear and self.epilogue.activation.name is None

    @property
    def keeps_results(self) -> bool:
        return self.epilogue.activation.name is not None

    def reference(self, *operands: Any) -> Arrays:
        count = len(self.core.operands)
        [sums] = self.core.reference(*operands[:count])
        return [self.epilogue.reference(sums, self.core.result, *operands[count:])]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        form, count, [dy] = self.core.result, len(self.core.operands), cotangents
        dbias = dresidual = None
        if self.keeps_results:
            gate = Finish(form, Epilogue(activation=self.epilogue.activation))
            dy, _, dbias, _ = gate.all_cotangents(apply, saved[-1:], dy)
            dresidual = dy
        else:
            _, wants_bias, wants_residual = self.epilogue.named(*wanted[count:])
            dbias = apply(Sums(form), dy)[0] if wants_bias else None
            dresidual = zero_padding(dy, form) if wants_residual else None
        own: Sequence[Any] = [None] * count
        if any(wanted[:count]):
            own = self.core.pullback(apply, saved[:count], [dy], wanted[:count])
        return *own, *self.epilogue.chosen(None, dbias, dresidual)


@dataclasses.dataclass(frozen=True)
class Finish(PixelOperation):
    """From sums and the operands of `epilogue`, which it applies in a pass of its own."""

    target = Normalize.target

    form: Form
    epilogue: Epilogue

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.results + self.epilogue.slots(self.form)

    @property
    def results(self) -> tuple[Slot, ...]:
        return (image_slot(self.form),)

    @property
    def attributes(self) -> dict[str, Any]:
        return {"epilogue": self.epilogue.encoded}

    @property
    def is_multilinear(self) -> bool:
        return self.epilogue.activation.name is None

    def call_operands(self, batch: Shape, *operands: jax.Array) -> Arrays:
        return operands[0], jnp.zeros(batch + self.form.shape[-1:], jnp.float32), *operands[1:]

    def reference(self, *operands: Any) -> Arrays:
        return [
            self.epilogue.reference(zero_padding(operands[0], self.form), self.form, *operands[1:])
        ]

    def pullback(
        self, apply: Apply, saved: Arrays, cotangents: Arrays, wanted: tuple[bool, ...]
    ) -> Sequence[Any]:
        dsums, *rest = self.all_cotangents(apply, saved, *cotangents)
        return dsums, *self.epilogue.chosen(*rest)

    def all_cotangents(self, apply: Apply, operands: Arrays, dy: jax.Array) -> Sequence[Any]:
        """Of the sums, a scale, a bias and the residual, which alone may be None."""
        sums, zeros = operands[0], jnp.zeros(self.form.shape[-1:], dy.dtype)
        scale, bias, residual = self.epilogue.named(*operands[1:])
        whole = Normalize(self.form, self.epilogue.activation, self.epilogue.residual)
        rest = whole.epilogue.chosen(
            zeros + 1 if scale is None else scale, zeros if bias is None else bias, residual
        )
        dsums, _, dscale, dbias, *dresidual = whole.pullback(apply, [sums, zeros, *rest], [dy], ())
        return dsums, dscale, dbias, next(iter(dresidual), None)
