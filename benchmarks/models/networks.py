"""The networks, each defined once in stock Flax. The peers run translations of them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx import Sequential
from jax.nn import leaky_relu, relu, relu6, sigmoid, silu

from . import transformers
from .parts import (
    Concatenation,
    Layer,
    Mean,
    OnSecondHalf,
    PixelShuffle,
    Pool,
    Product,
    Scale,
    Shuffle,
    Sum,
    Upsample,
    exact_gelu,
    identity,
)

LEARNING_RATE = 1e-4


def _made(layer: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """`build` draws the parameters."""
    return layer(*args, **options, rngs=nnx.Rngs(0))


def conv(
    inputs: int,
    outputs: int,
    size: int = 1,
    stride: int = 1,
    *,
    rank: int = 2,
    groups: int = 1,
    dilation: int = 1,
    bias: bool = True,
) -> nnx.Conv:
    padding = 0 if size == stride else dilation * (size // 2)
    options = {"feature_group_count": groups, "kernel_dilation": dilation, "use_bias": bias}
    return _made(nnx.Conv, inputs, outputs, (size,) * rank, stride, padding=padding, **options)


def conv_norm(
    inputs: int,
    outputs: int,
    size: int = 1,
    stride: int = 1,
    *,
    then: Layer = identity,
    **options: int,
) -> Sequential:
    norm = _made(nnx.BatchNorm, outputs, momentum=0.9)
    return Sequential(conv(inputs, outputs, size, stride, bias=False, **options), norm, then)


def depthwise(channels: int, size: int, stride: int, then: Layer = identity) -> Sequential:
    return conv_norm(channels, channels, size, stride, groups=channels, then=then)


def transposed(inputs: int, outputs: int, size: int, stride: int, rank: int) -> nnx.ConvTranspose:
    return _made(nnx.ConvTranspose, inputs, outputs, (size,) * rank, (stride,) * rank)


def classifier(*body: Layer, features: int) -> Sequential:
    return Sequential(*body, Mean(), _made(nnx.Linear, features, 1000))


def shufflenet_v1(groups: int, width: int) -> Sequential:
    def branch(inputs: int, hidden: int, outputs: int, stride: int) -> Sequential:
        return Sequential(
            conv_norm(inputs, hidden, groups=1 if inputs == 24 else groups, then=relu),
            Shuffle(groups),
            depthwise(hidden, 3, stride),
            conv_norm(hidden, outputs, groups=groups),
        )

    body: list[Layer] = [conv_norm(3, 24, 3, 2, then=relu), Pool(nnx.max_pool, 3)]
    stages = itertools.pairwise([24, width, 2 * width, 4 * width])
    for (inputs, outputs), units in zip(stages, (4, 8, 4)):
        down = branch(inputs, outputs // 4, outputs - inputs, 2)
        body += Concatenation(Pool(nnx.avg_pool, 3), down), relu
        for _ in range(units - 1):
            body += Sum(branch(outputs, outputs // 4, outputs, 1)), relu
    return classifier(*body, features=4 * width)


def shufflenet_v2() -> Sequential:
    def branch(inputs: int, half: int, stride: int) -> Sequential:
        return Sequential(
            conv_norm(inputs, half, then=relu),
            depthwise(half, 3, stride),
            conv_norm(half, half, then=relu),
        )

    body: list[Layer] = [conv_norm(3, 24, 3, 2, then=relu), Pool(nnx.max_pool, 3)]
    for (inputs, outputs), units in zip(itertools.pairwise([24, 116, 232, 464]), (4, 8, 4)):
        half = outputs // 2
        left = Sequential(depthwise(inputs, 3, 2), conv_norm(inputs, half, then=relu))
        body += Concatenation(left, branch(inputs, half, 2)), Shuffle(2)
        for _ in range(units - 1):
            body += OnSecondHalf(branch(half, half, 1)), Shuffle(2)
    return classifier(*body, conv_norm(464, 1024, then=relu), features=1024)


def inverted_residuals(
    widths: tuple[int, ...],
    repeats: tuple[int, ...],
    sizes: tuple[int, ...],
    activation: Layer,
    *,
    excites: bool,
) -> Sequential:
    def unit(inputs: int, hidden: int, outputs: int, size: int, stride: int) -> Layer:
        steps: list[Layer] = [conv_norm(inputs, hidden, then=activation)] if hidden > inputs else []
        steps.append(depthwise(hidden, size, stride, activation))
        if excites:
            squeeze, excite = conv(hidden, inputs // 4), conv(inputs // 4, hidden)
            steps.append(Product(Sequential(Mean(keepdims=True), squeeze, silu, excite, sigmoid)))
        whole = Sequential(*steps, conv_norm(hidden, outputs))
        return Sum(whole) if inputs == outputs else whole

    body: list[Layer] = [conv_norm(3, 32, 3, 2, then=activation)]
    stages = zip(itertools.pairwise([32, *widths]), repeats, sizes, (1, 2, 2, 2, 1, 2, 1))
    for index, ((inputs, outputs), count, size, stride) in enumerate(stages):
        body.append(unit(inputs, inputs * (6 if index else 1), outputs, size, stride))
        body += (unit(outputs, outputs * 6, outputs, size, 1) for _ in range(count - 1))
    return classifier(*body, conv_norm(widths[-1], 1280, then=activation), features=1280)


def mobilenet_v2() -> Sequential:
    widths, repeats = (16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1)
    return inverted_residuals(widths, repeats, (3,) * 7, relu6, excites=False)


def efficientnet_b0() -> Sequential:
    widths, repeats = (16, 24, 40, 80, 112, 192, 320), (1, 2, 2, 3, 3, 4, 1)
    return inverted_residuals(widths, repeats, (3, 3, 5, 3, 5, 5, 3), silu, excites=True)


def resnet(repeats: tuple[int, ...], *, bottleneck: bool) -> Sequential:
    def unit(inputs: int, hidden: int, outputs: int, stride: int) -> Layer:
        if bottleneck:
            steps = (
                conv_norm(inputs, hidden, then=relu),
                conv_norm(hidden, hidden, 3, stride, then=relu),
                conv_norm(hidden, outputs),
            )
        else:
            steps = conv_norm(inputs, hidden, 3, stride, then=relu), conv_norm(hidden, outputs, 3)
        return Sum(
            Sequential(*steps),
            identity if inputs == outputs else conv_norm(inputs, outputs, 1, stride),
        )

    body: list[Layer] = [conv_norm(3, 64, 7, 2, then=relu), Pool(nnx.max_pool, 3)]
    inputs = 64
    for stage, count in enumerate(repeats):
        outputs = (256 if bottleneck else 64) << stage
        for index in range(count):
            body += unit(inputs, 64 << stage, outputs, 2 if stage and not index else 1), relu
            inputs = outputs
    return classifier(*body, features=inputs)


def convnext_t() -> Sequential:
    def unit(width: int) -> Layer:
        wide, narrow = _made(nnx.Linear, width, 4 * width), _made(nnx.Linear, 4 * width, width)
        return Sum(
            Sequential(
                conv(width, width, 7, groups=width),
                norm(width),
                wide,
                exact_gelu,
                narrow,
                Scale(width),
            )
        )

    norm = functools.partial(_made, nnx.LayerNorm)
    body: list[Layer] = [conv(3, 96, 4, 4), norm(96)]
    for width, count in (96, 3), (192, 3), (384, 9), (768, 3):
        if width > 96:
            body += norm(width // 2), conv(width // 2, width, 2, 2)
        body += (unit(width) for _ in range(count))
    return Sequential(*body, Mean(), norm(768), _made(nnx.Linear, 768, 1000))


def unet(
    block: Callable[[int, int], Layer],
    up: Callable[[int, int], Layer],
    inputs: int,
    width: int,
    *deeper: int,
) -> Layer:
    """`block` and `up` make layers from numbers of input and output channels."""

    def pair(inputs: int) -> Sequential:
        return Sequential(block(inputs, width), block(width, width))

    if not deeper:
        return pair(inputs)
    below = Sequential(Pool(nnx.max_pool, 2), unet(block, up, width, *deeper), up(deeper[0], width))
    return Sequential(pair(inputs), Concatenation(below), pair(2 * width))


def unet_2d() -> Sequential:
    def block(inputs: int, outputs: int) -> Layer:
        return Sequential(conv(inputs, outputs, 3), _made(nnx.GroupNorm, outputs, 8), silu)

    def up(inputs: int, outputs: int) -> Layer:
        return Sequential(Upsample(), conv(inputs, outputs, 3))

    return Sequential(unet(block, up, 3, 32, 64, 128, 256), conv(32, 3))


def unet_3d() -> Sequential:
    block = functools.partial(conv_norm, size=3, rank=3, then=relu)
    up = functools.partial(transposed, size=2, stride=2, rank=3)
    return Sequential(unet(block, up, 1, 16, 32, 64), conv(16, 4, rank=3))


def super_resolution() -> Sequential:
    """EDSR's baseline at half its depth, which enlarges by 2."""
    units = [Sum(Sequential(conv(64, 64, 3), relu, conv(64, 64, 3))) for _ in range(8)]
    body = Sum(Sequential(*units, conv(64, 64, 3)))
    return Sequential(conv(3, 64, 3), body, conv(64, 256, 3), PixelShuffle(), conv(64, 3, 3))


def vocoder() -> Sequential:
    """Like HiFi-GAN's third generator, with one stack of dilated units for each rate."""
    body: list[Layer] = [conv(80, 256, 7, rank=1)]
    for width, rate in (128, 8), (64, 8), (32, 4):
        body += leaky_relu, transposed(2 * width, width, 2 * rate, rate, 1)
        for size, dilation in (3, 1), (5, 3), (7, 9):
            body.append(
                Sum(Sequential(leaky_relu, conv(width, width, size, rank=1, dilation=dilation)))
            )
    return Sequential(*body, leaky_relu, conv(32, 1, 7, rank=1), jnp.tanh)


def mlp() -> Sequential:
    return Sequential(*(step for _ in range(4) for step in (_made(nnx.Linear, 1024, 1024), relu)))


class Network(NamedTuple):
    define: Callable[[], nnx.Module]
    example: tuple[int, ...] = (224, 224, 3)  # The shape of one.
    kind: str = "convolutional"  # Or "transformer". The runtimes get no other.
    batches: tuple[int, ...] = (1, 8)  # In inference.
    trains: bool = True
    words: int = 0  # Unless 0, an example holds indices of so many.
    has_twin: bool = False  # Whether our layers can express it.


def _of_words(define: Any, tokens: int, batch: int, *, trains: bool = False) -> Network:
    return Network(define, (tokens,), "transformer", (batch,), trains, words=30000)


NETWORKS = {
    "ShuffleNet g3": Network(lambda: shufflenet_v1(3, 240), has_twin=True),
    "ShuffleNet g8": Network(lambda: shufflenet_v1(8, 384), has_twin=True),
    "ShuffleNetV2": Network(shufflenet_v2, has_twin=True),
    "MobileNetV2": Network(mobilenet_v2, has_twin=True),
    "EfficientNet-B0": Network(efficientnet_b0, has_twin=True),
    "ResNet-18": Network(lambda: resnet((2, 2, 2, 2), bottleneck=False), has_twin=True),
    "ResNet-50": Network(lambda: resnet((3, 4, 6, 3), bottleneck=True), has_twin=True),
    "ConvNeXt-T": Network(convnext_t),
    "U-Net": Network(unet_2d, (128, 128, 3)),
    "Super-resolution": Network(super_resolution, (64, 64, 3)),
    "Vocoder": Network(vocoder, (64, 80)),
    "3-D U-Net": Network(unet_3d, (32, 32, 32, 1)),
    "ViT-S": Network(transformers.vit_s, kind="transformer", batches=(1,)),
    "BERT": _of_words(transformers.bert_base, 128, 8, trains=True),
    "MiniLM": _of_words(transformers.minilm, 32, 1, trains=True),
    "Whisper-tiny encoder": Network(
        transformers.whisper_tiny, (3000, 80), "transformer", (1,), trains=False
    ),
    "GPT-2 prefill": _of_words(lambda: transformers.gpt2(128, 0), 128, 1),
    "GPT-2 step": _of_words(lambda: transformers.gpt2(1, 127), 1, 1),
    "MLP": Network(mlp, (1024,), "other", trains=False),
}


def build(define: Callable[[], nnx.Module]) -> nnx.Module:
    """The same random parameters each time. Flax's initializers compile for each shape."""
    graph, state = nnx.split(nnx.eval_shape(define))
    generator = np.random.default_rng(0)

    def draw(path: Any, leaf: Any) -> jax.Array:
        kind = jax.tree_util.keystr(path)
        if "kernel" in kind:
            values = generator.normal(0, np.prod(leaf.shape[:-1]) ** -0.5, leaf.shape)
        else:
            values = generator.uniform(-0.1, 0.1, leaf.shape) + ("scale" in kind or "var" in kind)
        return jax.device_put(values.astype(np.float32))

    return nnx.merge(graph, jax.tree.map_with_path(draw, state))
