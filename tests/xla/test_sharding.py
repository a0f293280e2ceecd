import re
import socket

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracle import assert_same_bits, counting
from stored_programs import export
from support import ROOT, finish, run_python, start_python

import jax_blocked as jb

COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter")
X = counting(8, 16, 4, 4)
SHUFFLED = oracle.shuffle(X, 2, 1)


def mesh_of(kind, shape=(4,)):
    names, types = ("x", "y")[: len(shape)], (kind,) * len(shape)
    return jax.make_mesh(shape, names, types, devices=jax.devices("cpu")[: np.prod(shape)])


def job(x):
    parts = jb.split(jb.to_blocked(x, "nChw8c"), [5], 1)
    joined = jb.concatenate(jb.shuffle_parts(parts, 2, axis=1), 1)
    rows = jb.reshape(jb.view(joined, (0, 0, -1)), (-1, 32), layout="aB12b")
    return jb.reshape(rows, (-1, 256)).to_dense()


def with_gradient(fun):
    def both(x, *args):
        y, pullback = jax.vjp(lambda x: fun(x, *args), x)
        return y, *pullback(y)

    return both


def run_without_collectives(fun, *args):
    compiled = jax.jit(fun).lower(*args).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    return compiled(*args)


@pytest.mark.parametrize("mode", ["auto", "explicit", "explicit in context", "shard_map", "vmap"])
def test_sharded_batch_needs_no_collective(lowering, mode):
    mesh = mesh_of(AxisType.Auto if mode == "auto" else AxisType.Explicit)
    x, fun = jax.device_put(X, NamedSharding(mesh, P("x"))), job
    if mode == "shard_map":
        fun = jax.shard_map(job, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    if mode == "vmap":

        def fun(x):
            shuffle = jax.vmap(lambda xb, x: jb.shuffle(jb.reshape_like(x, xb), 2, axis=0))
            return jb.reshape(shuffle(jb.to_blocked(x, "nChw8c"), x), (0, -1)).to_dense()

    with jax.set_mesh(mesh if mode == "explicit in context" else None):
        y, back = run_without_collectives(with_gradient(fun), x)
    assert_same_bits(y, SHUFFLED.reshape(8, -1))
    assert_same_bits(back, X)
    assert {shard.data.shape for shard in y.addressable_shards} == {(2, 256)}


def image_job(x, scales):
    """With a scale for all, for each channel, and for each example."""
    xb = jb.dequantize(jb.dequantize(x, 2.0), counting(16), axis=1, layout="nChw8c")
    xb = jb.depth_to_space(jb.dequantize(xb, scales, axis=0), 2, axis=1, mode="CRD")
    xb = jax.vmap(jb.dequantize)(jb.pad(xb[:, None, 1, ::-1], {3: 1}), scales)
    return xb.to_dense(dtype=jnp.bfloat16)


SCALES = counting(8) % 2 + 1
IMAGES = oracle.depth_to_space(X * 2 * counting(16, 1, 1), 2, -3, "CRD")[:, None, 1, ::-1]
IMAGES = np.pad(IMAGES * SCALES.reshape(8, 1, 1, 1) ** 2, [(0, 0)] * 3 + [(1, 1)])


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
def test_conversions_slices_and_pixel_shuffle_need_no_collective(lowering, mode):
    mesh = mesh_of(AxisType.Auto if mode == "auto" else AxisType.Explicit)

    def fun(x, scales):
        y, pullback = jax.vjp(image_job, x, scales)
        return y, *pullback(y), jb.quantize(x, 16.0, 3, dtype=np.int8, layout="nChw8c")

    expected = jax.jit(fun)(X, SCALES)
    if mode == "shard_map":
        fun = jax.shard_map(fun, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    args = jax.device_put((X, SCALES), NamedSharding(mesh, P("x")))
    y, dx, dscales, steps = run_without_collectives(fun, *args)
    assert_same_bits(y, IMAGES.astype(jnp.bfloat16))
    assert_same_bits(steps, oracle.quantize(X, 16, 3, np.int8))
    assert_same_bits(dx, expected[1])
    np.testing.assert_allclose(dscales, expected[2], 1e-5)


def test_an_export_for_one_device_is_right_on_several():
    call = export(image_job, X, SCALES, platforms=["cpu"]).call
    args = jax.device_put((X, SCALES), NamedSharding(mesh_of(AxisType.Auto), P("x")))
    assert_same_bits(jax.jit(call)(*args), IMAGES.astype(jnp.bfloat16))


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.any_jax
def test_many_parts_keep_the_rules_short_and_the_batch_sharded(devices):
    x = counting(4, 900, 2)
    sharded = jax.device_put(x, NamedSharding(mesh_of(AxisType.Auto, (devices,)), P("x")))

    def parts(x):
        return jb.split(jb.to_blocked(x, "aBc2b"), 300, 1)

    rules = re.findall("op_sharding_rule<.*?custom>", jax.jit(parts).lower(sharded).as_text())
    assert max(map(len, rules)) < 2000  # jaxlib 0.10.2 copies a rule to each result.
    for index, part in enumerate(run_without_collectives(parts, sharded)):
        assert_same_bits(part.data, oracle.store(x[:, 3 * index : 3 * index + 3], "aBc2b"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_eager_calls_run_on_local_shards(kind):
    x = jax.device_put(X, NamedSharding(mesh_of(kind, (2,)), P("x")))
    y = jb.shuffle(jb.to_blocked(x, "nChw8c"), 2, axis=1).to_dense()
    assert [shard.data.shape for shard in y.addressable_shards] == [(4, 16, 4, 4)] * 2
    assert_same_bits(y, SHUFFLED)
    assert_same_bits(jb.concatenate([X, x], 1), np.concatenate([X, X], 1))
    assert_same_bits(jb.with_sizes(x, {1: 3}).reshape(0, -1).data[:, :48], X[:, :3].reshape(8, 48))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "spec", [P(), P(None, "x"), P("x", "y"), P(("x", "y")), P(None, None, "y", "x")], ids=str
)
@pytest.mark.slow
def test_every_other_sharding_gives_right_values(lowering, kind, spec):
    x = jax.device_put(X, NamedSharding(mesh_of(kind, (2, 2)), spec))

    def moves(x):
        mixed = jb.concatenate([x, X], 1)
        inner = jax.vmap(lambda x: jb.to_blocked(x, "aBc3b"), 1)(x).to_dense()
        rows = jb.reshape(jb.to_blocked(x, "nhwc"), (2, -1)).to_dense()
        return *with_gradient(job)(x), jb.shuffle(x, 4, axis=0), mixed, inner, rows

    expected = [SHUFFLED.reshape(8, -1), X, oracle.shuffle(X, 4, 0), np.concatenate([X, X], 1)]
    expected += [X.swapaxes(0, 1), X.reshape(2, -1)]
    for actual, want in zip(jax.jit(moves)(x), expected, strict=True):
        assert_same_bits(actual, want)
    assert_same_bits(jb.shuffle(x, 2, axis=1), SHUFFLED)
    scales = SCALES + 0 * x.max((1, 2, 3))  # vmap needs it sharded as the batch is.
    assert_same_bits(jax.jit(image_job)(x, scales), IMAGES.astype(jnp.bfloat16))


@pytest.mark.parametrize("mode", ["auto", "explicit", "shard_map"])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.slow
def test_sharded_ragged_batch(lowering, mode, shared):
    mesh = mesh_of(AxisType.Auto if mode == "auto" else AxisType.Explicit)
    lengths = np.int32(5) if shared else np.arange(8, dtype=np.int32)
    spec = P() if shared else P("x")

    def flatten(x, lengths):
        xb = jb.to_blocked(jb.with_sizes(x, {1: lengths}, mode="clip"), "nChw8c")
        return jb.reshape(xb, (0, -1)).to_dense()

    def pack(x, lengths):
        return jb.reshape(jb.with_sizes(x, {1: lengths}), -1).to_dense()

    args = jax.device_put((X, lengths), (NamedSharding(mesh, P("x")), NamedSharding(mesh, spec)))
    if mode == "shard_map":
        flatten = jax.shard_map(flatten, mesh=mesh, in_specs=(P("x"), spec), out_specs=P("x"))
    y, back = run_without_collectives(with_gradient(flatten), *args)
    expected = X * (np.arange(16) < np.reshape(lengths, (-1, 1)))[..., None, None]
    assert_same_bits(y, expected.reshape(8, -1))
    assert_same_bits(back, expected)
    assert_same_bits(np.trim_zeros(np.asarray(jax.jit(pack)(*args))), expected[expected > 0])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("fun", "message"),
    [
        (lambda x, n: jb.with_sizes(x, {1: n + 10}), r"size 17 of axis 1 is outside 0\.\.16"),
        (lambda x, n: jb.with_sizes(x, {1: n // 7 + 2}).reshape(0, 32), "48"),
        (lambda x, n: jb.with_sizes(x, {1: n // 7 + 2}).reshape(0, -1, 32), "48"),
        (lambda x, n: jb.with_sizes(x, {1: n // 7}) + jb.with_sizes(x, {1: 0}), "1"),
    ],
)
def test_a_bad_size_on_one_shard_fails_them_all(kind, fun, message):
    lengths = np.arange(8, dtype=np.int32)
    args = jax.device_put((X, lengths), NamedSharding(mesh_of(kind), P("x")))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(lambda *args: fun(*args).sum())(*args).block_until_ready()


def test_shard_map_maps_blocked_arrays_and_mixes_replicated_ones():
    mesh = mesh_of(AxisType.Auto)
    xb, extra = jb.to_blocked(X, "nChw8c"), jnp.ones((2, 3, 4, 4))

    def joined(spec):
        def join(xb, extra):
            return jb.concatenate([extra, xb], 1)

        return jax.shard_map(join, mesh=mesh, in_specs=(spec, P()), out_specs=spec)

    assert_same_bits(joined(P("x"))(xb, extra), np.concatenate([X[:, :3] * 0 + 1, X], 1))
    gradient = jax.grad(lambda extra: joined(P("x"))(xb, extra).to_dense().sum())(extra)
    assert_same_bits(gradient, extra * 4)
    for layout in ("nChw4c", "nhwc"):
        with pytest.raises(jb.LayoutError, match="only the batch axes"):
            joined(P(None, "x"))(jb.to_blocked(X, layout), extra)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_inner_axis_can_become_the_batch(kind):
    x = jax.device_put(X.swapaxes(0, 1), NamedSharding(mesh_of(kind), P(None, "x")))
    mapped = jax.vmap(lambda x: jb.to_blocked(x, "Chw8c"), in_axes=1)
    assert_same_bits(run_without_collectives(mapped, x), X)
    assert_same_bits(run_without_collectives(lambda x: jb.transpose(x, (1, 0, 2, 3)), x), X)


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    script = ROOT / "tests" / "programs" / "distributed.py"
    processes = [start_python(script, port, rank) for rank in range(2)]
    try:
        assert all("2 local shards agree" in finish(process) for process in processes)
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_persistent_cache_hits_on_a_second_run(tmp_path):
    script = ROOT / "tests" / "programs" / "cached.py"
    assert "hits=0 misses=1" in run_python(script, tmp_path)
    assert "hits=1 misses=0" in run_python(script, tmp_path)
