"""Convolutions of 8-bit integers, bit for bit against lax on int32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from nn_support import image_layout
from support import custom_calls, dirty, tuned

import jax_blocked as jb
from jax_blocked import _native

pytestmark = pytest.mark.usefixtures("on_cpu")


TAGS = {3: "aCb16c", 4: "aDbc16d", 5: "aEbcd16e"}


def exact(x, kernel, strides=1, padding=0, dilation=1, input_dilation=1, groups=1):
    rank = kernel.ndim - 2
    spatial = "DHW"[-rank:]
    return lax.conv_general_dilated(
        np.int32(x),
        np.int32(kernel),
        *(np.broadcast_to(strides, rank).tolist(), np.broadcast_to(padding, (rank, 2)).tolist()),
        *(np.broadcast_to(steps, rank).tolist() for steps in (input_dilation, dilation)),
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        groups,
    )


def integers(rng, shape, dtype):
    """A third are each extreme."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.integers(2 * low - high, 2 * high - low, shape).clip(low, high).astype(dtype)


def drawn(seed):
    rng = np.random.default_rng(seed)
    rank, kind = rng.choice([1, 2, 2, 2, 3]), seed % 5
    groups = [1, 1, rng.integers(2, 6), rng.integers(2, 40), rng.integers(2, 9)][kind]
    inputs = [rng.integers(1, 70), rng.integers(1, 6), rng.integers(1, 22), 1, rng.integers(1, 4)][
        kind
    ]
    outputs = [rng.integers(1, 80), 24, rng.integers(1, 40), 1, rng.integers(1, 4)][kind]
    window = rng.integers(1, 7 - rank, rank)
    options = {
        "strides": rng.choice([1, 1, 1, 2, 3], rank).tolist(),
        "dilation": rng.choice([1, 1, 1, 2, 5], rank).tolist(),
        "input_dilation": rng.choice([1, 2, 3], rank).tolist() if rng.random() < 0.25 else 1,
        "padding": rng.integers(-1, 4, (rank, 2)).tolist(),
        "groups": int(groups),
    }
    size = (window - 1) * options["dilation"] + 3 + rng.integers(0, [150, 40, 7][rank - 1], rank)
    dtypes = [np.int8, np.uint8][seed % 2], [np.int8, np.uint8][seed % 3 == 0]
    x = integers(rng, (rng.integers(1, 3), *size, inputs * groups), dtypes[0])
    return x, integers(rng, (*window, inputs, outputs * groups), dtypes[1]), options


@pytest.mark.parametrize("seed", range(int(__import__("os").environ.get("NN", 30))))
def test_sums_equal_those_of_lax_on_every_microkernel(seed):
    x, kernel, options = drawn(seed)
    image = x if seed % 5 == 1 else dirty(x, TAGS[x.ndim])
    conv = jax.jit(lambda x, k: jb.nn.conv(x, k, preferred_element_type=jnp.int32, **options))
    assert "conv" in custom_calls(conv, image, kernel)
    expected, before = (
        jb.to_blocked(exact(x, kernel, **options), image_layout(x.ndim - 2)),
        jb.isa(),
    )
    try:
        for isa in "avx512", "avx2", "baseline":
            _native.cap_isa(isa)
            for without in (), ("avx512_vnni", "avx_vnni"):
                list(map(_native.disable_feature, without))
                with tuned(**({"byte_pixels": 9, "thread_operations": 1} if without else {})):
                    np.testing.assert_array_equal(conv(image, kernel).data, expected.data)
    finally:
        _native.cap_isa(before)
