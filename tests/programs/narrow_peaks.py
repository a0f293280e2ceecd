"""Prints how many megabytes each convolution in bf16 adds to the peak, beyond its result."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_blocked as jb


def megabytes(field):
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) >> 10


def report(x, **options):
    kernel = np.random.default_rng(0).normal(size=(3, 3, 32, 32)).astype(jnp.bfloat16)
    x = jax.block_until_ready(jb.to_blocked(x, jb.nn.LAYOUT))
    job = jax.jit(lambda x, kernel: jb.nn.conv(x, kernel, **options)).lower(x, kernel).compile()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS:")
    result = jax.block_until_ready(job(x, kernel))
    print(megabytes("VmHWM:") - before - (result.data.nbytes >> 20))


images, sizes = jnp.ones((256, 48, 48, 32), jnp.bfloat16), np.ones(256, np.int32)
report(images, strides=2)
report(images.reshape(16, 192, 192, 32), dilation=95, padding="VALID")
report(images.at[0, 3, 3, 3].set(jnp.nan))
report(jb.with_sizes(images, {1: sizes, 2: sizes}))
