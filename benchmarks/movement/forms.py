"""Each case in plain array operations: on NumPy the reference, on jax.numpy the peer."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from .cases import Case
from .layouts import block, load, load_channels_last, pad_to_multiple, store, store_channels_last
from .operations import swap_groups

Form = Callable[..., list[Any]]


def forms(xp: ModuleType, case: Case) -> dict[str, Form]:
    """Ways to compute the case's stored outputs from its stored inputs."""
    operation, source, target = case.operation, case.source, case.target
    channels = [shape[1] for shape in case.input_shapes]

    def via_nchw(*inputs: Any) -> list[Any]:
        xs = [load(xp, x, source, count) for x, count in zip(inputs, channels)]
        return [store(xp, y, target) for y in operation.plain(xp, xs, 1)]

    def via_nhwc(*inputs: Any) -> list[Any]:
        xs = [load_channels_last(xp, x, source, count) for x, count in zip(inputs, channels)]
        return [store_channels_last(xp, y, target) for y in operation.plain(xp, xs, xs[0].ndim - 1)]

    def as_stored(x: Any) -> list[Any]:
        return list(operation.plain(xp, [x], 1))

    def pair_blocks(x: Any) -> list[Any]:
        pairs = pad_to_multiple(xp, x, 1, 2).reshape(len(x), -1, 2, *x.shape[2:])
        return [xp.moveaxis(pairs, 2, -2).reshape(*pairs.shape[:2], *x.shape[2:-1], 16)]

    def gather(x: Any) -> list[Any]:
        order = swap_groups(np.arange(case.shape[1]), operation.groups, 0)
        if not block(source):
            return [xp.take(x, order, axis=1 if source == "nchw" else -1, mode="clip")]
        return [store(xp, xp.take(load(xp, x, source, *channels), order, 1, mode="clip"), target)]

    def stack(x: Any) -> list[Any]:
        axis = 1 if source == "nchw" else x.ndim - 1
        return [xp.stack(xp.split(x, operation.groups, axis), axis + 1).reshape(x.shape)]

    if case.kind == "reorder 8c to 16c":
        return {"via nchw": via_nchw, "pair blocks": pair_blocks}
    if operation.spares_channels and block(source):
        return {"via nchw": via_nchw, "as stored": as_stored}
    found: dict[str, Form] = {"via nchw": via_nchw}
    if "nchw" not in (source, target):
        found["via nhwc"] = via_nhwc
    if operation.name == "shuffle":
        found |= {"gather": gather} if block(source) else {"gather": gather, "stack": stack}
    return found
