"""Takes a pretrained ResNet-18 from f32 to int8 with Qwix, and times both under `jb.optimize`.

It needs qwix, huggingface_hub, safetensors, and scikit-learn and Pillow for the two sample photos.
The weights are those published as timm/resnet18.a1_in1k.
"""

import itertools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import nnx
from sklearn.datasets import load_sample_images

import jax_blocked as jb

BATCH = 8
RULES = [qwix.QuantizationRule(weight_qtype=jnp.int8, act_qtype=jnp.int8, act_static_scale=True)]


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, taps: int, stride: int, rngs: nnx.Rngs):
        self.conv = nnx.Conv(
            inputs, outputs, (taps, taps), stride, padding=taps // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        stride = outputs // inputs
        self.first = ConvNorm(inputs, outputs, 3, stride, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, rngs)
        self.skip = ConvNorm(inputs, outputs, 1, stride, rngs) if stride > 1 else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.second(jax.nn.relu(self.first(x)))
        return jax.nn.relu(y + (self.skip(x) if self.skip else x))


class ResNet(nnx.Module):
    def __init__(self, widths: tuple[int, ...] = (64, 64, 64, 128, 128, 256, 256, 512, 512)):
        rngs = nnx.Rngs(0)
        self.stem = ConvNorm(3, widths[0], 7, 2, rngs)
        self.blocks = nnx.List([Block(*pair, rngs) for pair in itertools.pairwise(widths)])
        self.head = nnx.Linear(widths[-1], 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(jax.nn.relu(self.stem(x)), (3, 3), (2, 2), [(1, 1)] * 2)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


def pretrained() -> ResNet:
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file

    model = ResNet()
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    layers = [(model.stem, "conv1", "bn1")]
    for i, block in enumerate(model.blocks):
        name = f"layer{i // 2 + 1}.{i % 2}"
        layers += [(block.first, f"{name}.conv1", f"{name}.bn1")]
        layers += [(block.second, f"{name}.conv2", f"{name}.bn2")]
        layers += [(block.skip, f"{name}.downsample.0", f"{name}.downsample.1")] * bool(block.skip)
    for layer, conv, norm in layers:
        layer.conv.kernel[...] = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        layer.norm.scale[...], layer.norm.bias[...], layer.norm.mean[...], layer.norm.var[...] = (
            weights[f"{norm}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
    model.head.kernel[...], model.head.bias[...] = weights["fc.weight"].T, weights["fc.bias"]
    return model


def crops(count: int, size: int) -> np.ndarray:
    """Random parts of the sample photos, with ImageNet's normalization."""
    photos, rng = np.stack(load_sample_images().images), np.random.default_rng(0)
    corners = rng.integers(0, np.subtract(photos.shape[1:3], size), (count, 2))
    parts = [photos[i % 2, y : y + size, x : x + size] for i, (y, x) in enumerate(corners)]
    return np.float32((np.stack(parts) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])


def in_int8(model: nnx.Module, images: np.ndarray) -> nnx.Module:
    """With static scales that suit these images. Qwix cannot calibrate under `jit`."""
    observer = qwix.quantize_model(model, qwix.QtProvider(RULES), images)
    observer(images)
    states = nnx.state(model, nnx.Param), nnx.state(observer, qwix.QuantStat)
    weights, ranges = map(nnx.to_pure_dict, states)
    quantized = qwix.quantize_model(model, qwix.PtqProvider(RULES), images)
    nnx.update(quantized, qwix.quantize_params(weights, quantized, ranges))
    return quantized


def classify(
    run: Callable[[np.ndarray], jax.Array], images: np.ndarray
) -> tuple[np.ndarray, float]:
    """The top classes, and the median seconds for a batch."""
    run(images[:BATCH]).block_until_ready()
    classes, seconds = [], []
    for batch in np.split(images, len(images) // BATCH):
        start = time.perf_counter()
        classes.append(np.asarray(run(batch)).argmax(-1))
        seconds.append(time.perf_counter() - start)
    return np.concatenate(classes), statistics.median(seconds)


def compare(model: nnx.Module, images: np.ndarray) -> None:
    """The first batch calibrates, and the others are classified."""
    quantized, images = in_int8(model, images[:BATCH]), images[BATCH:]
    ways = {
        "f32, stock JAX": lambda x: model(x),
        "f32, optimize": jb.optimize(lambda x: model(x)),
        "int8, stock JAX": lambda x: quantized(x),
        "int8, optimize": jb.optimize(lambda x: quantized(x)),
    }
    results = {name: classify(jax.jit(way), images) for name, way in ways.items()}
    print(f"{'':16}{f'ms for {BATCH}':>9}   top class as in f32   as in stock int8")
    for name, (classes, seconds) in results.items():
        f32, int8 = (np.sum(classes == results[f"{t}, stock JAX"][0]) for t in ("f32", "int8"))
        print(f"{name:16}{seconds * 1e3:9.1f}{f32:15} of {len(images)}{int8:13} of {len(images)}")


if __name__ == "__main__":
    compare(pretrained(), crops(9 * BATCH, 224))
