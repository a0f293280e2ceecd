"""The networks as one would write them with our layers."""

import functools
from typing import Any

import jax
from flax import nnx

import jax_blocked as jb
import jax_blocked.nnx as jbx

from . import parts


class _Steps(nnx.Sequential):
    """Keeps two halves apart between the steps that take them so."""

    def __call__(self, x: Any) -> Any:
        for layer in self.layers:
            if isinstance(x, tuple) and isinstance(layer, parts.OnSecondHalf):
                x = x[0], layer.layer(x[1])
            elif isinstance(layer, parts.Shuffle):
                shuffle = jb.shuffle_parts if isinstance(x, tuple) else jb.shuffle
                x = shuffle(x, layer.groups, axis=-1)
            else:
                x = jb.concatenate(x, -1) if isinstance(x, tuple) else x
                x = (
                    (layer.left(x), layer.right(x))
                    if isinstance(layer, parts.Concatenation)
                    else layer(x)
                )
        return x


def _mapped(function: parts.Layer, x: Any) -> Any:
    return x.map(function) if isinstance(x, jb.BlockedArray) else function(x)


def with_our_layers(layer: Any) -> Any:
    """Its parameters keep their order."""
    match layer:
        case nnx.Sequential(layers=[nnx.Conv() as conv, nnx.BatchNorm() as norm, then]):
            activation = None if then is parts.identity else then.__name__
            options = {"momentum": norm.momentum, "activation": activation, "rngs": nnx.Rngs(0)}
            return nnx.Sequential(
                with_our_layers(conv), jbx.BatchNorm(norm.num_features, **options)
            )
        case nnx.Sequential():
            return _Steps(*map(with_our_layers, layer.layers))
        case nnx.Conv() if not layer.use_bias:  # The others get a dense vector of means.
            names = "kernel_size", "strides", "padding", "feature_group_count", "use_bias"
            options = {name: getattr(layer, name) for name in names}
            return jbx.Conv(layer.in_features, layer.out_features, **options, rngs=nnx.Rngs(0))
        case parts.Branches():
            return type(layer)(with_our_layers(layer.left), with_our_layers(layer.right))
        case parts.OnSecondHalf():
            return parts.OnSecondHalf(with_our_layers(layer.layer))
        case parts.Pool():
            return parts.Pool(getattr(jb.nn, layer.function.__name__), layer.size)
    return functools.partial(_mapped, layer) if layer is jax.nn.relu else layer
