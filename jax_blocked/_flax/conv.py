"""The convolution layer."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jax_blocked._array.array import BlockedArray
from jax_blocked._array.tensor import pack, pack_like, unpack
from jax_blocked._flax.layer import Layer, refuse_unsupported
from jax_blocked._layout.arguments import as_items
from jax_blocked._layout.errors import LayoutError, ShapeError
from jax_blocked._nn.conv import conv
from jax_blocked._nn.epilogue import as_activation
from jax_blocked._nn.window import as_count, as_padding, as_pair, as_steps

_UNSUPPORTED = (
    "mask",
    "precision",
    "preferred_element_type",
    "conv_general_dilated",
    "promote_dtype",
)


class Conv(Layer, nnx.Conv):
    """`flax.nnx.Conv` in two dimensions, with a fused activation.

    Args:
        in_features: The input's channels.
        out_features: The result's channels.
        kernel_size: `(height, width)`.
        strides: An int, or one for each spatial axis.
        padding: `"SAME"`, `"VALID"`, an int, or a `(low, high)` pair for each spatial axis.
        input_dilation: Must be 1.
        kernel_dilation: An int, or one for each spatial axis.
        feature_group_count: How many groups of channels are convolved apart.
        activation: `None`, `"relu"` or `"relu6"`.
        rngs: Draws the parameters.
        options: Flax's others. `mask`, `precision`, `preferred_element_type`,
            `conv_general_dilated` and `promote_dtype` must keep their defaults.

    Returns:
        When called on `(..., H, W, in_features)`: a `BlockedArray` in `nn.LAYOUT`.

    Raises:
        ShapeError: If a size or an option is out of range.
        TypeError: If an option is not supported.

    Example:
        >>> import flax.nnx, jax.numpy as jnp, jax_blocked.nnx as jbx
        >>> layer = jbx.Conv(3, 24, (3, 3), activation="relu", rngs=flax.nnx.Rngs(0))
        >>> layer(jnp.ones((2, 8, 8, 3)))
        BlockedArray(float32[2,8,8,24], aDbc16d: axis 3 in blocks of 16)
    """

    __module__ = "jax_blocked.nnx"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        padding: str | int | Sequence[Any] = "SAME",
        input_dilation: int | Sequence[int] | None = 1,
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        activation: str | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        refuse_unsupported(nnx.Conv, options, _UNSUPPORTED)
        if as_steps(input_dilation, "Conv: input_dilation") != (1, 1):
            raise TypeError(f"Conv: input_dilation={input_dilation} is not supported")
        if len(as_items(kernel_size, "Conv: kernel_size")) != 2:
            raise ShapeError(
                f"Conv: kernel_size must be (height, width), got {kernel_size!r}. Only 2-D "
                "convolution is supported, and Flax reads a single size as 1-D."
            )
        inputs = as_count(in_features, "Conv: in_features")
        outputs = as_count(out_features, "Conv: out_features")
        groups = as_count(feature_group_count, "Conv: feature_group_count")
        if inputs % groups or outputs % groups:
            raise ShapeError(
                f"Conv: feature_group_count={groups} must divide in_features={inputs} and "
                f"out_features={outputs}"
            )
        self.activation = as_activation(activation, "Conv")
        super().__init__(
            inputs,
            outputs,
            as_pair(kernel_size, "Conv: kernel_size"),
            as_steps(strides, "Conv: strides"),
            padding=as_padding(padding, "Conv"),
            kernel_dilation=as_steps(kernel_dilation, "Conv: kernel_dilation"),
            feature_group_count=groups,
            rngs=rngs,
            **options,
        )

    def __call__(self, inputs: Any, out_sharding: Any = None) -> BlockedArray:  # type: ignore[override]
        """Convolves `inputs`. `out_sharding` is Flax's, and may split only batch axes."""
        image = unpack(inputs, "Conv")
        bias = None if self.bias is None else self.bias[...]
        data, kernel, bias = self.promote_dtype(
            (image.data, self.kernel[...], bias), dtype=self.dtype
        )
        y = conv(
            pack_like(inputs, image._replace(data=data)),
            kernel,
            bias,
            strides=self.strides or 1,
            padding=self.padding,
            dilation=self.kernel_dilation or 1,
            groups=self.feature_group_count,
            activation=self.activation,
        )
        return y if out_sharding is None else _resharded(y, out_sharding)


def _resharded(y: BlockedArray, sharding: Any) -> BlockedArray:
    data, form, _ = unpack(y, "Conv")
    spec = getattr(sharding, "spec", sharding)
    if not isinstance(spec, jax.P):
        raise TypeError(
            f"Conv: out_sharding must be a PartitionSpec or a NamedSharding, got {sharding!r}"
        )
    if any(tuple(spec)[form.batch_ndim :]):
        raise LayoutError(
            f"Conv: out_sharding={spec} splits H, W or C, which the layout of the result "
            f"{form.shape} owns. Shard only the batch axes, or reshard its .to_dense()."
        )
    return pack(jax.sharding.reshard(data, sharding), form)
