"""Turns a batch of photos into the int8 `CHW32` buffer of an inference engine, and reads it back.

It needs scikit-learn and Pillow for the two sample photos.
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_sample_images

import jax_blocked as jb

# ImageNet's statistics for each colour, in units of a uint8 pixel.
MEAN, STD = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
STEP = 2.7 / 127  # No normalized pixel is further than 2.7 from 0.
LAYOUT = jb.Layout("CHW32", axes="nhwc")


@jax.jit
def prepare(photos: jax.Array) -> jb.BlockedArray:
    """Crops and normalizes, and folds 3 by 3 pixels into 27 channels, which nearly fill a block."""
    normalized = jb.dequantize(photos[:, :426, :639], 1 / STD, MEAN, axis=-1)
    folded = jb.space_to_depth(normalized, 3, axis=-1, mode="DCR")
    return jb.quantize(folded, STEP, dtype=jnp.int8, layout=LAYOUT)


@jax.jit
def restore(xb: jb.BlockedArray) -> jax.Array:
    normalized = jb.depth_to_space(jb.dequantize(xb, STEP, layout="abcd"), 3, axis=-1, mode="DCR")
    return normalized.to_dense() * STD + MEAN


def main() -> None:
    photos = np.stack(load_sample_images().images)
    print(jb.explain(prepare, photos))

    xb = prepare(photos)
    buffer = xb.tobytes()  # What the engine takes.
    print(f"\n{len(photos)} photos became {len(buffer):,} bytes: {xb}")

    restored = restore(jb.from_buffer(buffer, xb.shape, LAYOUT, jnp.int8))
    error = np.abs(restored - photos[:, :426, :639]).max()
    assert error <= 0.501 * STEP * STD.max()
    print(f"Read back, no pixel is off by more than {error:.2f} of 255: half a step")


if __name__ == "__main__":
    main()
