"""The programs in fixtures/. Run this file to write those that are missing; never rewrite one."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from oracle import counting

import jax_blocked as jb

FIXTURES = Path(__file__).parent / "fixtures"


def stored_export(name):
    """Skips the test once JAX finds the file too old. stored_calls.py still tests its calls."""
    try:
        return jax.export.deserialize(bytearray((FIXTURES / f"{name}.jaxexport").read_bytes()))
    except ValueError as error:
        if "backward-compatibility window" in str(error):
            pytest.skip(f"{name} has expired: {error}")
        raise


def export(fun, *specs, **options):
    return jax.export.export(jax.jit(fun), **options, disabled_checks=jb.export_checks())(*specs)


def spec(shape, dtype=np.float32, **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, **options), dtype)


def main_job(x):
    return jb.reshape(jb.shuffle(jb.to_blocked(x, "nChw8c"), 2, axis=1), (0, -1)).to_dense()


def parts(xb):
    joined = jb.concatenate(jb.shuffle_parts(jb.split(xb, [4], 1), 2, axis=1), 1)
    return jb.reshape(joined, (0, 5, 6), layout="aBc4b")


def pack(x, lengths):
    return jb.reshape(jb.with_sizes(x, {1: lengths}), (-1, 2))


def image_job(x, scale):
    """Every mode of convert, slice both ways, and pixel shuffle both ways."""
    xb = jb.pad(jb.to_blocked(x, "nChw8c", dtype="float16")[:, ::-3], {2: (1, 1), 3: (2, 0)})
    xb = jb.space_to_depth(jb.depth_to_space(xb, 2, axis=1, mode="CRD"), 2, axis=1, mode="DCR")
    steps = jb.quantize(xb, scale, np.arange(1, 9), dtype="int8", axis=1)
    return jb.dequantize(steps, scale, layout="nchw").to_dense()


def mobile(x):
    """Under `optimize`: every kind of stage, a packed kernel, and Winograd's algorithm."""

    def conv(x, outputs, taps, groups=1):
        kernel = np.cos(counting(outputs, x.shape[1] // groups, taps, taps), dtype=np.float32) / 4
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=groups)

    y = jax.lax.reduce_window(conv(x, 16, 2), -np.inf, jax.lax.max, (1, 1, 2, 2), (1,) * 4, "SAME")
    y = conv(y.reshape(2, 2, 8, 32, 32).swapaxes(1, 2).reshape(y.shape), 16, 3, 16)
    return conv(conv(y * y.mean((2, 3), keepdims=True), 16, 1), 16, 3)


def ragged_layers(x, kernel, lengths):
    """With its gradient, this has the calls of windows with run-time sizes, and every check."""
    y = jb.nn.conv(jb.with_sizes(x, {1: lengths}), kernel, strides=2, activation="relu")
    y = jb.nn.max_pool(y, (2,), padding="SAME") + jb.with_sizes(y, {1: (lengths + 1) // 2})
    return y[..., 1:].sum(1)


def training_loss(weights, x):
    """Under `optimize`, with batch statistics. Its export holds the backward pass too."""
    kernel, scale = weights
    y = jax.lax.conv(x, kernel, (1, 1), "SAME")
    y = (y - y.mean((0, 2, 3), keepdims=True)) * jax.lax.rsqrt(y.var((0, 2, 3), keepdims=True) + 1)
    y = jax.nn.silu(y * scale[:, None, None])
    return (jax.lax.conv(y, kernel, (2, 2), "VALID") ** 2).mean()


def mixed(x):
    """Under `optimize`: integers, joined vectors, bf16 and attention. Only the last rounds."""

    def conv(x, dtype, result):
        kernel = (counting(3, 3, x.shape[-1], 32) % 3 - 1).astype(dtype)
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, numbers, preferred_element_type=result
        )

    y = conv(jax.numpy.round(x / 0.25).astype("int8"), "int8", "int32").astype("float32")
    y = jax.nn.relu((y - counting(32) % 5) * (counting(32) % 2 + 1) + counting(32) % 3)
    y = conv((y > 2).astype("bfloat16"), "bfloat16", None).astype("float32")
    heads = y.reshape(len(x), -1, 2, 16) / 16
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)


def unchanged_model(x):
    y = jax.lax.conv(x, np.cos(counting(20, 3, 3), dtype=np.float32), (2,), "SAME")
    return (jax.nn.relu(y - y.mean(2, keepdims=True)) ** 2).sum(2)


def on_lengths(x, lengths):
    return jb.apply(unchanged_model, jb.with_sizes(x, {2: lengths[:, None]}))


def _contents():
    blocked = jb.to_blocked(counting(2, 6, 5), "aBc4b")
    ragged = jb.with_sizes(blocked, {1: [6, 2]}, minimum={1: 1})
    arrays = jax.tree.map(np.asarray, (blocked, ragged))
    return {
        "main_job_v1.jaxexport": export(main_job, spec("b, 12, h, w")).serialize(vjp_order=1),
        "parts_v1.jaxexport": export(parts, blocked).serialize(),
        "pack_v1.jaxexport": export(pack, counting(2, 4, 3), np.int32([1, 1])).serialize(),
        "image_job_v1.jaxexport": export(image_job, spec("b, 24, 2, 2"), spec("")).serialize(),
        "mobile_v2.jaxexport": export(jb.optimize(mobile), spec("2, 3, 32, 32")).serialize(),
        "ragged_v2.jaxexport": export(
            ragged_layers, spec("3, 7, 3"), spec("3, 3, 4"), spec("3", np.int32)
        ).serialize(vjp_order=1),
        "training_2825772.jaxexport": export(
            jb.optimize(training_loss), [spec("5, 5, 3, 3"), spec("5")], spec("b, 5, 6, 6")
        ).serialize(vjp_order=1),
        "mixed_v3.jaxexport": export(jb.optimize(mixed), spec("2, 16, 16, 3")).serialize(),
        "sized_v1.jaxexport": export(on_lengths, spec("3, 3, 9"), spec("3", np.int32)).serialize(
            vjp_order=1
        ),
        "objects_v1.pickle": pickle.dumps((blocked.layout, jb.Bounded(1, 6), *arrays)),
    }


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Keeps local paths out.
    for name, content in _contents().items():
        if not (FIXTURES / name).exists():
            (FIXTURES / name).write_bytes(content)
