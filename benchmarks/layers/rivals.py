"""Each layer's three passes, in each library's own layout."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import lax

import jax_blocked as jb
from benchmarks.timing import Rival, reusing_output

from .cases import Layer

PASSES = "forward", "input gradient", "kernel gradient"


class Data(NamedTuple):
    x: np.ndarray
    kernel: np.ndarray
    dy: np.ndarray


class Pass(NamedTuple):
    rival: Rival
    dense: Callable[[Any], np.ndarray]  # Gives a result as lax has it.


def _options(layer: Layer) -> dict[str, Any]:
    pad = (layer.taps - 1) * layer.dilation - layer.pad if layer.transposed else layer.pad
    return {
        "strides": (1 if layer.transposed else layer.stride,) * layer.rank,
        "padding": ((pad, pad),) * layer.rank,
        "input_dilation": (layer.stride if layer.transposed else 1,) * layer.rank,
        "dilation": (layer.dilation,) * layer.rank,
    }


def _lax_conv(layer: Layer, x: Any, kernel: Any) -> jax.Array:
    axes = "DHW"[-layer.rank :]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(x, kernel, *_options(layer).values(), numbers, layer.groups)


def draw(layer: Layer) -> Data:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, kernel = normal(layer.shape), normal(layer.kernel_shape)
    return Data(
        x, kernel, normal(jax.eval_shape(functools.partial(_lax_conv, layer), x, kernel).shape)
    )


def _jax_pass(name: str, conv: Callable[..., Any], arguments: list[Any], which: str) -> Pass:
    leaves, tree = jax.tree.flatten(arguments)

    def result(*leaves: Any) -> Any:
        x, kernel, dy = tree.unflatten(leaves)
        if which == "forward":
            return conv(x, kernel)
        if which == "input gradient":
            return jax.vjp(lambda x: conv(x, kernel), x)[1](dy)[0]
        return jax.vjp(lambda kernel: conv(x, kernel), kernel)[1](dy)[0]

    structure = jax.tree.structure(jax.eval_shape(result, *leaves))
    rival = reusing_output(
        name, lambda *leaves: jax.tree.leaves(result(*leaves)), list(map(np.asarray, leaves))
    )
    return Pass(rival, lambda outputs: np.asarray(structure.unflatten(outputs)))


def blocked(x: np.ndarray) -> jb.BlockedArray:
    axes = "dhw"[2 - x.ndim :]
    return jb.to_blocked(x, jb.Layout(f"nC{axes}16c", axes=f"n{axes}c"))


def ours(layer: Layer, data: Data, which: str, **epilogue: Any) -> Pass:
    conv = functools.partial(jb.nn.conv, groups=layer.groups, **_options(layer), **epilogue)
    x = data.x if layer.shape[-1] <= 3 else blocked(data.x)  # A stem reads its image as it comes.
    return _jax_pass("ours", conv, [x, data.kernel, blocked(data.dy)], which)


def of_lax(layer: Layer, data: Data, which: str) -> Pass:
    return _jax_pass("lax", functools.partial(_lax_conv, layer), list(data), which)


def _torch_kernel(layer: Layer, kernel: np.ndarray) -> np.ndarray:
    """With its channels last, and a group's inputs and outputs where PyTorch has them."""
    if not layer.transposed:
        return np.moveaxis(kernel, -1, 0)
    flipped = np.flip(kernel, range(layer.rank)).reshape(*kernel.shape[:-1], layer.groups, -1)
    return np.moveaxis(flipped, (-2, -3), (0, 1)).reshape(layer.shape[-1], *kernel.shape[:-2], -1)


def of_torch(layer: Layer, data: Data, which: str) -> Pass:
    """Channels-last, which for one spatial axis takes a second of size 1."""
    lifted = [1] * (layer.rank == 1)

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array.reshape(len(array), *lifted, *array.shape[1:]).copy()).movedim(
            -1, 1
        )

    x, weight, dy = map(tensor, (data.x, _torch_kernel(layer, data.kernel), data.dy))
    stride, dilation = (lifted + [step] * layer.rank for step in (layer.stride, layer.dilation))
    padding = [0] * len(lifted) + [layer.pad] * layer.rank
    options = stride, padding, dilation, layer.transposed, [0] * len(stride), layer.groups
    wanted = [which == "input gradient", which == "kernel gradient", False]

    def run() -> list[torch.Tensor]:
        if which == "forward":
            return [torch.ops.aten.convolution(x, weight, None, *options)]
        return [
            torch.ops.aten.convolution_backward(dy, x, weight, None, *options, wanted)[
                wanted.index(True)
            ]
        ]

    def dense(outputs: list[torch.Tensor]) -> np.ndarray:
        values = outputs[0].movedim(1, -1).numpy()
        if which != "kernel gradient":
            return values.reshape((data.dy if which == "forward" else data.x).shape)
        kernel = np.empty(data.kernel.size, np.float32)
        positions = _torch_kernel(layer, np.arange(kernel.size).reshape(data.kernel.shape))
        kernel[positions.ravel()] = values.ravel()
        return kernel.reshape(data.kernel.shape)

    return Pass(Rival("torch", run, openmp=True), dense)


PEERS = {"lax": of_lax, "torch": of_torch}
