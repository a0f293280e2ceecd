"""Models from other packages, unchanged. Each is a function of weights and images."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

os.environ["KERAS_BACKEND"] = "jax"

import jax
import numpy as np


class Model(NamedTuple):
    apply: Callable[[Any, jax.Array], jax.Array]
    weights: Any
    example: tuple[int, ...] = (224, 224, 3)


def drawn(shapes: Any) -> Any:
    """Weights under which every layer matters. Initializers compile once for each shape."""
    generator = np.random.default_rng(0)

    def draw(leaf: Any) -> jax.Array:
        sizes = sorted(leaf.shape)
        if sizes[-2:-1] in ([], [1]):  # It may be a variance.
            return jax.device_put(generator.uniform(0.7, 1.3, leaf.shape).astype(leaf.dtype))
        return jax.device_put(
            generator.normal(0, np.prod(sizes[:-1]) ** -0.5, leaf.shape).astype(leaf.dtype)
        )

    return jax.tree.map(draw, shapes)


def keras_model(name: str, size: int = 224, **options: Any) -> Model:
    import keras

    # In this scope, Keras initializes no variable.
    with keras.StatelessScope(initialize_variables=False):
        model = getattr(keras.applications, name)(
            weights=None, input_shape=(size, size, 3), classifier_activation=None, **options
        )
    shapes = [
        [jax.ShapeDtypeStruct(variable.shape, variable.dtype) for variable in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    ]
    return Model(
        lambda weights, x: model.stateless_call(*weights, x)[0], drawn(shapes), (size, size, 3)
    )


def haiku_model(size: int = 224, **options: Any) -> Model:
    import haiku as hk

    model = hk.transform_with_state(
        lambda x, is_training: hk.nets.MobileNetV1(**options)(x, is_training)
    )
    initial = functools.partial(model.init, is_training=True)
    shapes = jax.eval_shape(initial, jax.random.key(0), np.ones((1, size, size, 3), np.float32))
    return Model(
        lambda weights, x: model.apply(*weights, None, x, False)[0], drawn(shapes), (size, size, 3)
    )


def equinox_model(size: int = 128, widths: tuple[int, ...] = (32, 64, 128, 256)) -> Model:
    """Equinox has no models of its own. Its layers take one channels-first example."""
    import equinox as eqx

    def define(key: jax.Array) -> eqx.Module:
        layers = []
        for inputs, width in zip((3, *widths), widths):
            layers += [
                eqx.nn.Conv2d(inputs, width, 3, padding=1, key=key),
                eqx.nn.GroupNorm(4, width),
                eqx.nn.Lambda(jax.nn.silu),
                eqx.nn.Conv2d(width, width, 5, padding=2, groups=width, key=key),
                eqx.nn.Lambda(jax.nn.relu),
                eqx.nn.MaxPool2d(2, 2),
            ]
        head = eqx.nn.Lambda(lambda x: x.mean((1, 2))), eqx.nn.Linear(widths[-1], 10, key=key)
        return eqx.nn.Sequential([*layers, *head])

    shapes, rest = eqx.partition(
        eqx.filter_eval_shape(define, jax.random.key(0)),
        lambda x: isinstance(x, jax.ShapeDtypeStruct),
    )
    return Model(
        lambda weights, x: jax.vmap(eqx.combine(weights, rest))(x), drawn(shapes), (3, size, size)
    )


def linen_resnet50() -> Model:
    """That of the jax-resnet package, with the weights published as timm/resnet50.a1_in1k."""
    import jax_resnet
    from flax.traverse_util import unflatten_dict
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    published = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    places = {"layers_0/ConvBlock_0": ("conv1", "bn1")}
    units = [f"layer{s}.{i}" for s, count in enumerate((3, 4, 6, 3), 1) for i in range(count)]
    for index, unit in enumerate(units, 2):
        for i in range(3):
            places[f"layers_{index}/ConvBlock_{i}"] = f"{unit}.conv{i + 1}", f"{unit}.bn{i + 1}"
        if unit.endswith(".0"):
            places[f"layers_{index}/ResNetSkipConnection_0/ConvBlock_0"] = (
                f"{unit}.downsample.0",
                f"{unit}.downsample.1",
            )
    weights = {
        "params/layers_19/kernel": published["fc.weight"].T,
        "params/layers_19/bias": published["fc.bias"],
    }
    for place, (conv, norm) in places.items():
        weights |= {
            f"params/{place}/Conv_0/kernel": published[f"{conv}.weight"].transpose(2, 3, 1, 0),
            f"params/{place}/BatchNorm_0/scale": published[f"{norm}.weight"],
            f"params/{place}/BatchNorm_0/bias": published[f"{norm}.bias"],
            f"batch_stats/{place}/BatchNorm_0/mean": published[f"{norm}.running_mean"],
            f"batch_stats/{place}/BatchNorm_0/var": published[f"{norm}.running_var"],
        }
    return Model(
        jax_resnet.ResNet50(n_classes=1000).apply, jax.device_put(unflatten_dict(weights, "/"))
    )


PUBLISHED = "Linen ResNet-50"  # The others have random weights.
FOREIGN: dict[str, Callable[[], Model]] = {
    **{
        f"Keras {name}": functools.partial(keras_model, name)
        for name in ("MobileNetV3Large", "EfficientNetB0", "DenseNet121", "Xception")
    },
    "Haiku MobileNetV1": haiku_model,
    "Equinox": equinox_model,
    PUBLISHED: linen_resnet50,  # The download comes last.
}
