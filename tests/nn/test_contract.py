"""What a convolution promises, at shapes where it takes Winograd's algorithm. The oracle is f64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from nn_support import dense_conv, image_layout
from rewrite_support import run_rewritten

import jax_blocked as jb

pytestmark = [pytest.mark.any_jax, pytest.mark.usefixtures("on_cpu")]

# An image's shape, the outputs and the dilation.
SHAPES = [
    ((2, 16, 15, 64), 48, 1),
    ((2, 6, 7, 8, 32), 32, 1),
    ((2, 101, 96), 64, 1),
    ((1, 20, 21, 40), 57, 2),
]
KINDS = ["normal", "integers", "masks", "flat", "one sign", "magnitudes"]
WAYS = ["nn.conv", "optimize", "apply"]


@functools.cache
def passes(way, dilation=1, precision=None):
    """From `x`, a kernel and `dy` to the result and both gradients."""

    def conv(x, kernel):
        rank = kernel.ndim - 2
        plain = functools.partial(dense_conv, dilation=(dilation,) * rank)
        if way == "nn.conv":
            return jb.nn.conv(x, kernel, dilation=dilation).to_dense()
        if way == "apply":
            return jb.apply(plain, jb.to_blocked(x, image_layout(rank)), kernel).to_dense()
        return jb.optimize(plain)(x, kernel)

    @jax.jit
    def run(x, kernel, dy):
        with jax.default_matmul_precision(precision):
            y, pullback = jax.vjp(conv, x, kernel)
            return y, *pullback(dy)

    return lambda *arrays: list(map(np.asarray, run(*arrays)))


def taps_of(x, dilation):
    """What each tap reads for every output, along a new first axis."""
    rank = x.ndim - 2
    padded = np.pad(np.float64(x), [(0, 0), *[(dilation, dilation)] * rank, (0, 0)])
    starts = np.array(list(np.ndindex((3,) * rank))) * dilation
    return np.stack([padded[:, *map(slice, start, start + x.shape[1:-1])] for start in starts])


def convolved(x, kernel, dilation):
    """The result, and what its error is measured against."""
    taps, weights = taps_of(x, dilation), np.float64(kernel).reshape(-1, *kernel.shape[-2:])
    return sum(map(np.matmul, taps, weights)), abs(taps).sum(0) @ abs(weights).max(0)


def adjoint(kernel):
    return np.flip(kernel, range(kernel.ndim - 2)).mT


def exact_passes(x, kernel, dy, dilation):
    taps = taps_of(x, dilation).reshape(3 ** (x.ndim - 2), -1, x.shape[-1]).mT
    rows = np.float64(dy).reshape(-1, dy.shape[-1])
    dkernel = (taps @ rows).reshape(kernel.shape), abs(taps).sum(0) @ abs(rows)
    return convolved(x, kernel, dilation), convolved(dy, adjoint(kernel), dilation), dkernel


def rectangles(rng, shape, side=5):
    tiles = rng.normal(size=shape)
    for axis in range(1, len(shape) - 1):
        tiles = tiles.take(np.arange(shape[axis]) // side, axis)
    return tiles


def drawn(kind, shape, outputs, rng, dilation=1):
    shapes = shape, (*[3] * (len(shape) - 2), shape[-1], outputs), (*shape[:-1], outputs)
    x, kernel, dy = (rng.normal(size=each) for each in shapes)
    if kind in ("integers", "masks"):
        x, kernel, dy = (np.sign(a) * np.ceil(abs(a)) for a in (x, kernel, dy))
    if kind == "masks":
        x, dy = x > 1, dy > 1
    if kind == "flat":  # With a few inputs that are added directly.
        kernel.flat[:: kernel.size // 7 + 1] = 0
        x, dy = (rectangles(rng, a.shape, 5 * dilation) for a in (x, dy))
    if kind == "one sign":  # Quiet and loud pixels, some of them so sparse that a tap meets none.
        x, dy = (a**2 * 10.0 ** rng.integers(-9, 3, (*a.shape[:-1], 1)) for a in (x, dy))
        x, dy = (a * (rng.random(a.shape) < 10 ** rng.uniform(-2, 0, a.shape[-1])) for a in (x, dy))
        kernel = abs(kernel)
    if kind == "magnitudes":
        units = 10 ** rng.permutation(np.linspace(-20, 20, shape[-1]))
        x, dy = x * units, dy * 10 ** rng.uniform(-10, 10, outputs)
        kernel /= units[:, None] ** rng.integers(2)
    return [np.float32(a) for a in (x, kernel, dy)]


def cases():
    for i, kind in enumerate(KINDS):
        for j, case in enumerate(SHAPES):
            yield pytest.param(kind, *case, WAYS[j % 3], [i, j], id=f"{kind}-{j}")


@pytest.mark.parametrize(("kind", "shape", "outputs", "dilation", "way", "seed"), list(cases()))
def test_every_result_keeps_the_contract(kind, shape, outputs, dilation, way, seed, isa):
    rng, run = np.random.default_rng(seed), passes(way, dilation)
    x, kernel, dy = drawn(kind, shape, outputs, rng, dilation)
    found = run(x, kernel, dy)
    for ours, (exact, size) in zip(found, exact_passes(x, kernel, dy, dilation)):
        assert np.all(abs(ours - exact) <= 1e-5 * size + 1e-36)
        if kind in ("integers", "masks"):
            np.testing.assert_array_equal(ours, exact)
        if kind == "one sign":
            assert ours.min() >= 0

    if kind == "flat":
        for ours, image in zip(found, (x, dy)):
            comb = slice(None), *[slice(None, None, dilation)] * (image.ndim - 2)
            ours, windows = ours[comb], taps_of(image[comb], 1)
            for axis in range(1, image.ndim - 1):
                is_flat = np.all(np.diff(windows, axis=1 + axis) == 0, (0, -1))
                assert is_flat.any()
                assert not np.diff(ours, axis=axis)[is_flat].any()

    for filler in -9999, -1e30, 3e38, np.inf, np.nan:
        hidden = rng.random((*shape[:-1], 1)) < 0.01
        hidden[0, ..., shape[-2] // 2 :, :] = True
        untouched = ~taps_of(hidden, dilation).any((0, -1))
        images = [np.where(hidden, np.float32(filler), image) for image in (x, dy)]
        changed = run(images[0], kernel, images[1])
        for before, after in zip(found[:2], changed):
            assert before[untouched].tobytes() == after[untouched].tobytes()

    # On numbers that round, the algorithm shows in the last bits. One sign rules it out.
    plain = drawn("normal", shape, outputs, rng)
    both = (f(plain[0], kernel, plain[2]) for f in (run, passes(way, dilation, "highest")))
    ran = [np.mean(ours != direct) > 0.5 for ours, direct in zip(*both)]
    assert ran == [kind != "one sign"] * 2 + [True]


def image_and_kernel(seed=0):
    return drawn("normal", (2, 16, 16, 64), 64, np.random.default_rng(seed))


@pytest.mark.parametrize("way", WAYS)
def test_a_causal_mask_hides_later_pixels(way):
    x, kernel, _ = image_and_kernel()
    kernel *= (np.arange(9) < 5).reshape(3, 3, 1, 1)
    is_later = (np.arange(256) > 7 * 16 + 6).reshape(16, 16, 1)
    dy = np.float32(np.broadcast_to(~is_later, x.shape))
    y, dx, _ = passes(way)(x, kernel, dy)
    changed, *_ = passes(way)(np.where(is_later, 1e9 * x, x), kernel, dy)
    np.testing.assert_array_equal(y * dy, changed * dy)
    assert not (dx * is_later).any()


def test_many_zeros_send_only_their_block_to_the_direct_method(isa):
    x, kernel, dy = image_and_kernel()
    kernel[1, 2, :, 20] = kernel[0, 1, 40, :] = 0
    ours, direct = (passes("nn.conv", 1, each)(x, kernel, dy) for each in (None, "highest"))
    for found, expected, block in zip(ours, direct, (1, 2)):
        same = (found == expected).reshape(-1, 4, 16).all((0, 2))
        assert same.tolist() == [each == block for each in range(4)]


@pytest.mark.parametrize("every", [1, 16], ids=["all channels", "a few"])
@pytest.mark.parametrize(("shape", "outputs", "dilation"), SHAPES)
def test_a_tiny_tap_keeps_its_sign_and_a_zero_hides(shape, outputs, dilation, every, isa):
    rng, run = np.random.default_rng(every), passes("nn.conv", dilation)
    x, kernel, dy = drawn("normal", shape, outputs, rng)
    centre = kernel[(1,) * (len(shape) - 2)]
    # Pixels so far apart that no window has two, and that fall on each output of a square.
    comb = slice(None), *[slice(0, None, 3 * dilation)] * (len(shape) - 2)
    for tiny in 1e-4, 2e-5, 1e-6, 1e-7, 1e-9, 1e-30, 0:
        centre[::every, ::every] = tiny
        lone = [np.zeros_like(image) for image in (x, dy)]
        for image in lone:
            image[*comb, ::every] = 1
        found = run(lone[0], kernel, lone[1])
        for ours in found[:2]:
            np.testing.assert_array_equal(np.sign(ours[*comb, ::every]), np.sign(tiny))
        for ours, (exact, size) in zip(run(x, kernel, dy), exact_passes(x, kernel, dy, dilation)):
            assert np.all(abs(ours - exact) <= 1e-5 * size)
    direct = passes("nn.conv", dilation, "highest")(x, kernel, dy)[0]
    assert (np.mean(run(x, kernel, dy)[0] != direct) > 0.5) == (every > 1)


@pytest.mark.parametrize(("shape", "outputs", "dilation"), SHAPES)
def test_sums_near_underflow_keep_their_sign(shape, outputs, dilation, isa):
    rng, run = np.random.default_rng(0), passes("nn.conv", dilation)
    x, kernel, dy = drawn("normal", shape, outputs, rng)
    kernel = rng.uniform(0.01, 1, kernel.shape).astype(np.float32)
    kernel[..., 1, :] *= -1
    kernel[..., 1:, 1] *= -1
    assert (
        np.mean(run(x, kernel, dy)[0] != passes("nn.conv", dilation, "highest")(x, kernel, dy)[0])
        > 0.5
    )
    comb = slice(None), *[slice(0, None, 3 * dilation)] * (len(shape) - 2), 0
    for tiny in 3e-38, 1e-37, 1e-36:
        x[:], x[comb] = 0, tiny
        y = run(x, kernel, dy)[0]
        assert y.min() >= 0 < y.max()


@pytest.mark.parametrize("density", [1, 0.02], ids=["dense", "sparse"])
@pytest.mark.parametrize(("shape", "outputs", "dilation"), SHAPES)
def test_each_tap_of_a_kernels_gradient_keeps_its_sign(shape, outputs, dilation, density, isa):
    rng, run = np.random.default_rng(0), passes("nn.conv", dilation)
    x, kernel, dy = drawn("normal", shape, outputs, rng)
    # Only one tap meets the comb of x from that of dy, where all terms of a pair have one sign.
    rank, step = len(shape) - 2, 3 * dilation
    comb = slice(None), *[slice(dilation, -dilation, step)] * rank
    signs = np.sign(dy[(0,) * (rank + 1)])
    dy, values = np.zeros_like(dy), abs(dy[comb])
    dy[comb] = values * signs * (rng.random(values.shape) < density)
    for tiny, tap in zip([1e-9, -1e-9, 0, 1e-25], [1, 0, 2, 2]):
        quiet = x.copy()
        met = slice(None), *[slice(tap * dilation, None, step)] * rank
        quiet[met] = tiny * (rng.random(x[met].shape) < density**0.5)
        ours, (exact, size) = (
            run(quiet, kernel, dy)[2],
            exact_passes(quiet, kernel, dy, dilation)[2],
        )
        np.testing.assert_array_equal(np.sign(ours[(tap,) * rank]), np.sign(exact[(tap,) * rank]))
        assert np.all(abs(ours - exact) <= 1e-5 * size)
    direct = passes("nn.conv", dilation, "highest")(quiet, kernel, dy)[2]
    assert np.mean((ours != direct)[direct != 0]) > 0.1


def test_a_full_mask_is_counted_exactly():
    mask = (np.random.default_rng(0).random((1, 32, 32, 1)) < 0.95) * np.ones(64, np.float32)
    counts = run_rewritten(jb.optimize(dense_conv), mask, np.ones((3, 3, 64, 64), np.float32))
    np.testing.assert_array_equal(counts[..., 0] == 9 * 64, taps_of(mask, 1).all((0, -1)))


def test_a_binary_network_gives_the_bits_of_lax():
    x, *kernels = (np.sign(image_and_kernel(seed)[min(seed, 1)]) for seed in range(4))

    def network(x):
        for kernel in kernels:
            x = jnp.sign(dense_conv(x, kernel))
        return x

    np.testing.assert_array_equal(run_rewritten(jb.optimize(network), x), network(x))


def test_ties_in_flat_regions_stay_ties():
    rng = np.random.default_rng(0)
    x, kernel = np.float32(rectangles(rng, (1, 20, 20, 64))), image_and_kernel()[1]

    def loss(x):
        return linen.max_pool(dense_conv(x, kernel), (2, 2), (2, 2)).sum()

    ours, expected = run_rewritten(jax.grad(jb.optimize(loss)), x), jax.jit(jax.grad(loss))(x)
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_a_nan_changes_no_other_channel_of_the_kernels_gradient(isa):
    x, kernel, dy = image_and_kernel()
    before = passes("nn.conv")(x, kernel, dy)[2]
    x[0, 0, 5, 3] = np.nan
    after = passes("nn.conv")(x, kernel, dy)[2]
    np.testing.assert_array_equal(np.isnan(after), np.isnan(exact_passes(x, kernel, dy, 1)[2][0]))
    np.testing.assert_array_equal(np.delete(after, 3, 2), np.delete(before, 3, 2))


def test_the_sizes_of_other_examples_change_no_bit():
    x, kernel, _ = drawn("normal", (24, 4, 4, 128), 128, np.random.default_rng(0))
    conv = jax.jit(lambda n: jb.nn.conv(jb.with_sizes(x, {1: n, 2: n}), kernel).to_dense()[0])
    for size in 2, 3, 4:
        alone = np.int32([size] + [1] * 23)
        np.testing.assert_array_equal(conv(alone), conv(np.full(24, size, np.int32)))


def test_terms_of_one_sign_from_channels_of_both(isa):
    x, kernel, dy = image_and_kernel()
    signs = np.float32([1, -1] * 32)
    x = np.where(np.arange(16)[:, None] % 4, abs(x) * 1e-6, 1e4)
    kernel = abs(kernel) * np.float32([1e-9, 1, 1e-9])[:, None, None]
    assert passes("nn.conv")(np.float32(x * signs), kernel * signs[:, None], dy)[0].min() > 0
