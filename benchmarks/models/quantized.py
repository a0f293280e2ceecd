"""A network as Qwix quantizes it to int8, with static scales."""

import jax
import jax.numpy as jnp
import qwix
from flax import nnx

RULES = [
    qwix.QuantizationRule(
        op_names=["conv_general_dilated", "dot_general"],  # It cannot take a resize's `einsum`.
        weight_qtype=jnp.int8,
        act_qtype=jnp.int8,
        act_static_scale=True,
    )
]


def in_int8(network: nnx.Module, images: jax.Array) -> nnx.Module:
    """Calibrated on these images."""
    # Qwix cannot calibrate under `jit`.
    observer = qwix.quantize_model(network, qwix.QtProvider(RULES), images)
    observer(images)
    states = nnx.state(network, nnx.Param), nnx.state(observer, qwix.QuantStat)
    weights, statistics = map(nnx.to_pure_dict, states)
    quantized = qwix.quantize_model(network, qwix.PtqProvider(RULES), images)
    nnx.update(quantized, qwix.quantize_params(weights, quantized, statistics))
    return quantized
