"""A ShuffleNetV2 in stock Flax, which `jax_blocked.optimize` runs blocked.

    python examples/shufflenet.py

trains it on scikit-learn's digits, checks each step's loss and gradient against plain Flax's, and
lists what runs.
"""

import argparse
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import tqdm

import jax_blocked as jb

# For each width, the channels of the three stages and of the last convolution.
CHANNELS = {
    0.5: (48, 96, 192, 1024),
    1.0: (116, 232, 464, 1024),
    1.5: (176, 352, 704, 1024),
    2.0: (244, 488, 976, 2048),
}


def conv_norm(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, *, groups: int = 1, rngs: nnx.Rngs
) -> nnx.Sequential:
    """A relu follows all but the depthwise ones."""
    options = {"padding": size // 2, "feature_group_count": groups, "use_bias": False}
    conv = nnx.Conv(inputs, outputs, (size, size), stride, **options, rngs=rngs)
    norm = nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs)
    return nnx.Sequential(conv, norm, *[nnx.relu] * (groups == 1))


def interleave(left: jax.Array, right: jax.Array) -> jax.Array:
    x = jnp.concatenate([left, right], axis=-1)
    return x.reshape(*x.shape[:-1], 2, -1).swapaxes(-1, -2).reshape(x.shape)


class Stage(nnx.Module):
    """A unit that halves the image, then units that each transform half of the channels."""

    def __init__(self, inputs: int, outputs: int, units: int, *, rngs: nnx.Rngs) -> None:
        half, conv = outputs // 2, functools.partial(conv_norm, rngs=rngs)

        def branch(channels: int, stride: int) -> nnx.Sequential:
            depthwise = conv(half, half, 3, stride, groups=half)
            return nnx.Sequential(conv(channels, half), depthwise, conv(half, half))

        self.left = nnx.Sequential(conv(inputs, inputs, 3, 2, groups=inputs), conv(inputs, half))
        self.right = branch(inputs, 2)
        self.branches = nnx.List([branch(half, 1) for _ in range(units - 1)])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = interleave(self.left(x), self.right(x))
        for branch in self.branches:
            left, right = jnp.split(x, 2, axis=-1)
            x = interleave(left, branch(right))
        return x


class ShuffleNetV2(nnx.Module):
    def __init__(
        self, width: float, units: Sequence[int], *, colors: int, classes: int, rngs: nnx.Rngs
    ) -> None:
        *channels, features = 24, *CHANNELS[width]
        self.stem = conv_norm(colors, channels[0], 3, 2, rngs=rngs)
        stages = zip(channels, channels[1:], units)
        self.stages = nnx.Sequential(*(Stage(*stage, rngs=rngs) for stage in stages))
        self.head = conv_norm(channels[len(units)], features, rngs=rngs)
        self.classifier = nnx.Linear(features, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        x = nnx.max_pool(self.stem(images), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.classifier(self.head(self.stages(x)).mean((1, 2)))


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 handwritten digits in a fixed random order, enlarged from 8x8 to 32x32."""
    from sklearn import datasets

    digits = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = digits.images[order, :, :, None].astype(np.float32) / 16
    enlarged = jax.image.resize(images, (len(order), 32, 32, 1), "cubic")
    return np.asarray(enlarged), digits.target[order]


def loss_of(model: nnx.Module, images: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_step(
    model: nnx.Module, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives plain Flax's loss, ours, and the relative difference of the gradients.

    Training amplifies rounding, so two free runs would drift apart as two seeds do.
    """
    expected, wanted = nnx.value_and_grad(loss_of)(nnx.clone(model), images, labels)
    loss, gradients = nnx.value_and_grad(jb.optimize(loss_of))(model, images, labels)
    optimizer.update(model, gradients)
    difference = optax.tree.norm(optax.tree.sub(gradients, wanted)) / optax.tree.norm(wanted)
    return expected, loss, difference


def train(model: nnx.Module, images: np.ndarray, labels: np.ndarray, steps: int) -> np.ndarray:
    """Gives a row of `train_step`'s results for each step."""
    optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)
    generator = np.random.default_rng(0)
    rows = []
    with tqdm(range(steps), desc="training") as progress:
        for _ in progress:
            batch = generator.choice(len(images), 32, replace=False)
            rows.append(np.array(train_step(model, optimizer, images[batch], labels[batch])))
            progress.set_postfix(flax=f"{rows[-1][0]:.4f}", blocked=f"{rows[-1][1]:.4f}")
    return np.array(rows)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Trains ShuffleNetV2 on scikit-learn's digits.")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--width", type=float, default=0.5, choices=CHANNELS)
    parser.add_argument("--units", type=int, nargs="+", default=[2, 2, 2], help="for each stage")
    options = parser.parse_args(arguments)
    if options.steps < 1 or min(options.units) < 1 or len(options.units) > 3:
        parser.error("--steps must be positive, and --units takes one to three positive counts")

    images, labels = load_digits()
    model = ShuffleNetV2(options.width, options.units, colors=1, classes=10, rngs=nnx.Rngs(0))
    losses = train(model, images[300:], labels[300:], options.steps)
    print(f"loss: {losses[0, 1]:.4f} at the first step, {losses[-1, 1]:.4f} at the last")
    print(f"largest difference from Flax's loss: {np.abs(losses[:, 0] - losses[:, 1]).max():.1e}")
    print(f"median relative difference from Flax's gradient: {np.median(losses[:, 2]):.1e}")

    model.eval()
    fast = jb.optimize(model)
    accuracy = np.mean(fast(images[:300]).argmax(-1) == labels[:300])
    print(f"accuracy on 300 held-out digits: {accuracy:.1%}\n")
    print(jb.explain(fast, images[:32], layers=True))


if __name__ == "__main__":
    main()
