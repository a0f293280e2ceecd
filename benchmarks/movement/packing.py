"""The section that packs a ragged batch."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_blocked as jb
from benchmarks.timing import fastest, reusing_output

from .limit import copy_rival
from .rivals import on_each_isa
from .rows import Options, Row, measure

_BATCHES = (64, 512, 768), (1_000_000, 8, 1)


def packing(options: Options) -> list[Row]:
    names = {shape: f"pack {'x'.join(map(str, shape))} half full f32" for shape in _BATCHES}
    return [_packed(name, *shape) for shape, name in names.items() if options.wants(name)]


def _packed(name: str, batch: int, longest: int, width: int) -> Row:
    random = np.random.default_rng(0)
    data = random.random((batch, longest, width), np.float32)
    half = random.integers(0, longest + 1, batch // 2)
    lengths = np.concatenate([half, longest - half]).astype(np.int32)
    present = np.arange(longest) < lengths[:, None]
    expected = np.zeros((batch * longest, width), np.float32)
    expected[: lengths.sum()] = data[present]

    def ours(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        return [jb.reshape(jb.with_sizes(x, {1: sizes}), (-1, width)).data]

    def gather(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        mask = (jnp.arange(longest) < sizes[:, None]).reshape(-1)
        (index,) = jnp.nonzero(mask, size=mask.size, fill_value=mask.size)
        return [jnp.take(x.reshape(-1, width), index, axis=0, mode="fill", fill_value=0)]

    def scatter(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        steps = jnp.arange(longest)
        starts = (jnp.cumsum(sizes) - sizes)[:, None]
        index = jnp.where(steps < sizes[:, None], starts + steps, batch * longest)
        return [jnp.zeros(expected.shape, x.dtype).at[index].set(x, mode="drop")]

    def overwrite(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        starts = jnp.cumsum(sizes) - sizes

        def step(i: jax.Array, out: jax.Array) -> jax.Array:
            rows = jnp.where(jnp.arange(longest)[:, None] < sizes[i], x[i], 0)
            return jax.lax.dynamic_update_slice(out, rows, (starts[i], 0))

        return [jax.lax.fori_loop(0, batch, step, jnp.zeros(expected.shape, x.dtype))]

    inputs = [data, lengths]
    plain = [reusing_output(form.__name__, form, inputs) for form in (gather, scatter, overwrite)]
    rivals = {
        "jnp": fastest([rival.checked([expected]) for rival in plain]),
        "copy": copy_rival(expected.nbytes),
    }
    return measure(name, on_each_isa(ours, inputs, [expected]), rivals, bytes=expected.nbytes)
