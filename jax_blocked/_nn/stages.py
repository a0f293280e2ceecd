"""A stage is one layer of a custom call: an operation, and then its post-ops."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp

from jax_blocked._layout.shapes import Shape
from jax_blocked._nn.image import Slot, widened
from jax_blocked._nn.operation import Operation
from jax_blocked._nn.post_ops import NO_POST_OPS, PostOps
from jax_blocked._nn.ragged import Ragged
from jax_blocked._xla.extension import _native
from jax_blocked._xla.primitive import Arrays

_TYPES = {"float16": 10, "float32": 11, "bfloat16": 16}  # As XLA numbers them.
# In the order of their keys in docs/format.md.
_FIELDS = (
    *("types", "rank", "channels", "window", "post_ops", "winograd", "packed", "epsilon"),
    *("centered", "counts", "sources", "weights", "dense"),
)


class Note(NamedTuple):
    """What `explain` tells of a stage."""

    source_info: Any = None
    absorbed: tuple[str, ...] = ()  # What came before it in the program.


@dataclasses.dataclass(frozen=True)
class Stage:
    """It takes the operands of `op`, then those of `post_ops`, and if `ragged` a table of sizes."""

    op: Operation
    post_ops: PostOps = NO_POST_OPS
    ragged: Ragged | None = None
    note: Note = dataclasses.field(default=Note(), compare=False, repr=False)

    @cached_property
    def operands(self) -> tuple[Slot, ...]:
        table = (self.ragged.slot,) if self.ragged else ()
        return self.op.operands + self.post_ops.slots(self.op.results[0].form) + table

    @cached_property
    def record(self) -> tuple[int, ...] | None:
        """For what does not depend on the images' type."""
        return self.record_for(jnp.bfloat16 if getattr(self.op, "paired", False) else jnp.float32)

    def record_for(self, dtype: Any) -> tuple[int, ...] | None:
        """None if no kernel takes it, as for an empty image or a symbolic number of channels."""
        if self.op.kind is None:
            return None
        slots = self.operands[: len(self.operands) - bool(self.ragged)] + self.written
        types = [_TYPES[jnp.dtype(slot.kernel_dtype(dtype)).name] for slot in slots]
        fields = {"types": types, "post_ops": self.post_ops.encoded, **self.op.fields}
        numbers: list[Any] = [self.op.kind]
        for name, values in fields.items():
            numbers += _FIELDS.index(name), len(values), *values
        if any(0 in slot.shape for slot in slots) or not all(isinstance(n, int) for n in numbers):
            return None
        return len(numbers) + 1, *map(int, numbers)

    @property
    def written(self) -> tuple[Slot, ...]:
        """The results that its kernel writes."""
        return tuple(slot for slot in self.op.results if not slot.is_passed_on)

    def reference(self, *operands: Any) -> Arrays:
        results = self._unrounded(*(map(widened, operands) if self.op.widens else operands))
        return [y.astype(s.dtype(operands[0].dtype)) for y, s in zip(results, self.op.results)]

    def _unrounded(self, *operands: Any) -> Arrays:
        if self.ragged:
            whole = Stage(self.ragged.without_padding(self.op), self.post_ops)
            return self.ragged.reference(whole, self.op.results, *operands)
        count = len(self.op.operands)
        y, *others = self.op.reference(*operands[:count])
        if self.post_ops:
            y = self.post_ops.reference(widened(y), self.op.results[0].form, *operands[count:])
        return [y, *others]


# Each reads the result of the one before, and takes its other operands after that one's.
Stages = tuple[Stage, ...]


def operand_slots(stages: Stages) -> tuple[Slot, ...]:
    return stages[0].operands[0], *itertools.chain(*(stage.operands[1:] for stage in stages))


def leading_shape(stages: Stages, first: Any) -> Shape:
    """The batch axes and then the example axes."""
    return first.shape[: first.ndim - len(stages[0].operands[0].shape)]


def shared_out(
    groups: Sequence[Stages], items: Sequence[Any]
) -> Iterator[tuple[Stages, list[Any]]]:
    """Given an item for each operand of all groups, each group with those after its image."""
    rest = iter(items[1:])
    return ((group, [next(rest) for _ in operand_slots(group)[1:]]) for group in groups)


def calls(stages: Stages) -> list[Stages]:
    """Cuts them into chains, whose inner images stay in the cache. The kernels say where."""
    found = []
    while stages:
        records, image = [stage.record for stage in stages], stages[0].operands[0].form
        known = list(itertools.takewhile(bool, records))
        count = 1
        if len(known) > 1 and image and all(isinstance(size, int) for size in image.shape):
            count = _native.chain_length(
                [n for record in known for n in record or ()], image.shape[:-1]
            )
        found.append(stages[:count])
        stages = stages[count:]
    return found
