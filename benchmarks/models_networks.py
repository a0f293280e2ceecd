"""The networks of the model benchmark, each defined once for every set of layers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from examples.shufflenet import FLAX, ConvNorm, Layers, ShuffleNetV2


class ShiftedConv(nnx.Conv):
    """Flax's layer, with depthwise convolution written as shifted multiply-adds."""

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.feature_group_count == 1:
            return super().__call__(x)
        size, stride, pad = self.kernel_size[0], self.strides, self.padding
        x = jnp.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
        rows, cols = (extent - size + 1 for extent in x.shape[1:3])
        y = sum(
            x[:, i : i + rows : stride, j : j + cols : stride] * self.kernel[i, j, 0]
            for i, j in itertools.product(range(size), repeat=2)
        )
        return y if self.bias is None else y + self.bias[...]


SHIFTED = dataclasses.replace(FLAX, conv=ShiftedConv)


def fold_dense_batch_norms(model: nnx.Module) -> None:
    """Folds each normalization into Flax's own convolution, as a careful user would."""
    for _, module in list(nnx.iter_modules(model)):
        if isinstance(module, ConvNorm):
            conv, norm = module.conv, module.norm
            factor = norm.scale[...] * jax.lax.rsqrt(norm.var[...] + norm.epsilon)
            conv.kernel[...] *= factor
            conv.bias = nnx.data(nnx.Param(norm.bias[...] - norm.mean[...] * factor))
            conv.use_bias = True
            activation = norm.activation
            module.norm = nnx.Sequential(getattr(jax.nn, activation)) if activation else None


class Residual(nnx.Module):
    def __init__(self, body: nnx.Module, shortcut: nnx.Module | None = None) -> None:
        self.body, self.shortcut = body, shortcut

    def __call__(self, x: Any) -> Any:
        return self.body(x) + (x if self.shortcut is None else self.shortcut(x))


class MobileNetV2(nnx.Module):
    # Expansion, channels, repeats and the first stride.
    STAGES = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
        (6, 320, 1, 1),
    )

    def __init__(self, layers: Layers, *, width: float = 1.0, rngs: nnx.Rngs) -> None:
        def scaled(channels: int) -> int:
            rounded = max(8, int(channels * width + 4) // 8 * 8)
            return rounded + 8 * (rounded < 0.9 * channels * width)

        conv = functools.partial(ConvNorm, activation="relu6", layers=layers, rngs=rngs)
        inputs, features = scaled(32), max(1280, scaled(1280))
        body: list[nnx.Module] = [conv(3, inputs, 3, 2)]
        for expansion, channels, repeats, first_stride in self.STAGES:
            for stride in [first_stride] + [1] * (repeats - 1):
                hidden, outputs = inputs * expansion, scaled(channels)
                unit = nnx.Sequential(
                    *([conv(inputs, hidden)] if expansion > 1 else []),
                    conv(hidden, hidden, 3, stride, groups=hidden),
                    conv(hidden, outputs, activation=None),
                )
                body.append(Residual(unit) if stride == 1 and inputs == outputs else unit)
                inputs = outputs
        self.body = nnx.Sequential(*body, conv(inputs, features))
        self.classifier = nnx.Linear(features, 1000, rngs=rngs)

    def __call__(self, images: Any) -> Any:
        return self.classifier(self.body(images).mean((1, 2)))


class ResNet18(nnx.Module):
    """For Flax's layers and ours, with the weights published as timm/resnet18.a1_in1k."""

    def __init__(self, layers: Layers, *, rngs: nnx.Rngs) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

        def load(conv: str, norm: str, stride: int, activation: str | None = None) -> ConvNorm:
            kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
            size, _, inputs, outputs = kernel.shape
            layer = ConvNorm(
                inputs, outputs, size, stride, activation=activation, layers=layers, rngs=rngs
            )
            layer.conv.kernel[...] = kernel
            names = {
                "scale": "weight",
                "bias": "bias",
                "mean": "running_mean",
                "var": "running_var",
            }
            for ours, theirs in names.items():
                getattr(layer.norm, ours)[...] = weights[f"{norm}.{theirs}"]
            return layer

        self.layers = layers
        self.stem = load("conv1", "bn1", 2, "relu")
        self.units = nnx.List([])
        for stage, index in itertools.product(range(1, 5), range(2)):
            name, stride = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            first = load(f"{name}.conv1", f"{name}.bn1", stride, "relu")
            body = nnx.Sequential(first, load(f"{name}.conv2", f"{name}.bn2", 1))
            shortcut = (
                load(f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride > 1 else None
            )
            self.units.append(Residual(body, shortcut))
        self.classifier = nnx.Linear(512, 1000, rngs=rngs)
        self.classifier.kernel[...] = weights["fc.weight"].T
        self.classifier.bias[...] = weights["fc.bias"]

    def __call__(self, images: Any) -> Any:
        x = self.layers.max_pool(self.stem(images), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for unit in self.units:
            x = unit(x)
            x = jax.nn.relu(x) if isinstance(x, jax.Array) else x.map(jax.nn.relu)
        return self.classifier(x.mean((1, 2)))


def build(name: str, layers: Layers, width: float) -> nnx.Module:
    """The same parameters for all `layers`."""
    if name == "resnet18":
        return ResNet18(layers, rngs=nnx.Rngs(0))
    network: Callable[..., nnx.Module] = {"shufflenet": ShuffleNetV2, "mobilenet": MobileNetV2}[
        name
    ]
    # Flax's initializers would compile once for each shape.
    model = nnx.eval_shape(lambda: network(layers, width=width, rngs=nnx.Rngs(0)))
    generator = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> jax.Array:
        kind = jax.tree_util.keystr(path)
        if "kernel" in kind:
            values = generator.normal(0, np.sqrt(1.5 / np.prod(leaf.shape[:-1])), leaf.shape)
        else:
            values = generator.uniform(-0.1, 0.1, leaf.shape) + ("scale" in kind or "var" in kind)
        return jax.device_put(values.astype(np.float32))

    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map_with_path(draw, state))
