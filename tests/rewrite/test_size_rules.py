"""Each operation along an axis of run-time size, against the cropped examples."""

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from rewrite_support import conv, normal, rows
from sizes_support import assert_as_cropped
from support import custom_calls

import jax_blocked as jb

W, TABLE = normal(4, 4) / 2, normal(12, 4)


def length(x):
    return x.shape[1]


def recurrent(x, w, reverse):
    def step(state, token):
        state = jnp.tanh(state @ w + token / jnp.linalg.norm(token, axis=-1, keepdims=True))
        return state, state

    last, states = lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=reverse)
    return last, states.swapaxes(0, 1)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, x), lambda x, dy: (dy[:, ::-1] * x.mean(1, keepdims=True),))

# Of `(batch, tokens, 4)` and a matrix.
SEQUENCES = {
    "elementwise": lambda x, w: (jnp.log(x * x) * w[0], 1 / x + w[1, 1], jax.nn.relu(x), x > 0),
    "reductions": lambda x, w: [
        f(x * w[0], 1) for f in (jnp.sum, jnp.var, jnp.max, jnp.min, jnp.prod)
    ],
    "searches": lambda x, w: (
        x.sum(1),
        x.argmax(1),
        abs(x).argmin(1),
        (x > -1).all(1),
        (x > 1).any(1),
    ),
    "softmax": lambda x, w: (jax.nn.softmax(x @ w, 1), jax.nn.logsumexp(x, (1, 2))),
    "products": lambda x, w: (jnp.einsum("ntc,ntd->ncd", x, x @ w), x @ x.swapaxes(1, 2)),
    "running": lambda x, w: (x.cumsum(1), lax.cumlogsumexp(x, 1, True), lax.cummax(x, 1, True)),
    "sorting": lambda x, w: (jnp.sort(x, 1), jnp.argsort(-x, 1), *lax.top_k(x[..., 0], 2)),
    "slices": lambda x, w: (
        x[:, 1:],
        x[:, :-1],
        x[:, -1],
        x[:, -2:],
        x[:, 1::2],
        x[:, length(x) // 2 :],
    ),
    "flips": lambda x, w: (x[:, ::-1], x[:, -2::-2, ::-1], jnp.roll(x, 2, 1), jnp.flip(x, (1, 2))),
    "pads": lambda x, w: (
        jnp.pad(x, [(0, 0), (2, 1), (1, 0)], constant_values=3),
        jnp.pad(x, [(0, 0), (-length(x) % 4, length(x)), (0, 0)]),
        jnp.pad(x, [(0, 0), (1, 1), (0, 0)], "reflect"),
        jnp.pad(x, [(0, 0), (1, 2), (0, 0)], "edge"),
        lax.pad(x, w[0, 0], [(0, 0, 0), (-1, 1, 2), (0, 0, 0)]),
    ),
    "joins": lambda x, w: (
        jnp.concatenate([x[:, :1] * w[0], x, 2 * x[:, 1:]], 1),
        jnp.stack([x, -x], 2),
        *jnp.split(x, [1], 1),
        jnp.tile(x, (1, 2, 1)),
        jnp.repeat(x, 2, 1),
    ),
    "positions": lambda x, w: (
        x * jnp.sin(jnp.arange(length(x))[:, None] / length(x)),
        x + (TABLE @ w)[: length(x)],
        x + jnp.asarray(TABLE)[jnp.arange(length(x))[::-1]],
        jnp.tril(x @ x.swapaxes(1, 2)),
    ),
    "gathers": lambda x, w: (
        jnp.take(x, jnp.array([0, 3, 8]), 1, fill_value=5),
        jnp.take(x, jnp.array([1, 8]), 1, mode="clip"),
        jnp.take_along_axis(x, jnp.argsort(x, 1), 1),
        lax.dynamic_slice_in_dim(x, jnp.int32(6), 2, 1),
    ),
    "updates": lambda x, w: (
        x.at[:, -1].set(w[0]),
        x.at[:, 1:].set(x[:, :-1]),
        x.at[:, jnp.array([0, 0, 6])].add(w[:3]),
        x.at[:, jnp.arange(length(x)) // 2].max(x + 1),
        lax.dynamic_update_slice_in_dim(x, 2 * x[:, :2], 5, 1),
    ),
    "reshapes": lambda x, w: (
        x.swapaxes(1, 2).reshape(x.shape[0], -1),
        (x.reshape(-1, 4) @ w).reshape(x.shape) + np.ones((len(x), 1, 4), "f4"),
        x[:, : length(x) // 2 * 2].reshape(x.shape[0], 2, -1, 4),
    ),
    "scans": lambda x, w: (recurrent(x, w, False), recurrent(x, w, True)),
    "branches": lambda x, w: (
        lax.cond(jnp.asarray(length(x)) > 4, lambda: x[:, ::-1], lambda: x @ w),
        jax.checkpoint(lambda x: jnp.sin(x) - x.mean(1, keepdims=True))(x),
        lax.fori_loop(0, 3, lambda _, x: (x @ w)[:, ::-1], x),
        reversed_gradient(x),
    ),
    "draws": lambda x, w: x * jax.random.normal(jax.random.key(1), x.shape),
    "gradients inside": lambda x, w: (
        jax.vjp(lambda x: conv(x, 4)[:, ::-1] ** 2, x)[1](x)[0],
        jax.vjp(lambda x: pooled(x, "max_pool", (3,), (2,), "SAME"), lax.stop_gradient(x))[1](
            x[:, ::2]
        ),
    ),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_along_tokens(name):
    assert_as_cropped(SEQUENCES[name], (3, 7, 4), {1: [7, 2, 5]}, W, minimum={1: 2})


def pooled(x, function, *options):
    return getattr(linen, function)(x, *options)


def resized(x, method, height, width):
    return jax.image.resize(x, (x.shape[0], height, width, x.shape[3]), method)


def group_norm(x):
    groups = x.reshape(*x.shape[:3], 4, -1)
    return jax.nn.standardize(groups, (1, 2, 4)).reshape(x.shape)


def attended(x):
    tokens = x.reshape(x.shape[0], -1, 2, 16)
    return jax.nn.dot_product_attention(tokens, tokens, tokens, is_causal=True).reshape(x.shape)


# Of `(batch, height, width, 32)`, with the stage that each must run as.
IMAGES = {
    "strided": (lambda x: conv(conv(x, stride=2), taps=4, stride=3), "conv"),
    "valid": (lambda x: conv(x, padding="VALID", rhs_dilation=(2, 1)), "conv"),
    "cropping": (lambda x: conv(x, padding=[(3, -1), (0, 4)], stride=2), "conv"),
    "transposed": (lambda x: conv(x, padding=[(2, 1), (1, 2)], lhs_dilation=(2, 2)), "conv"),
    "depthwise": (lambda x: jax.nn.silu(conv(x, 32, feature_group_count=32) + x), "residual"),
    "max pool": (lambda x: pooled(x, "max_pool", (3, 3), (2, 2), "SAME"), "max_pool"),
    "average pool": (lambda x: linen.avg_pool(x, (3, 2), (2, 1), "SAME", False), "avg_pool"),
    "global pool": (lambda x: x * pooled(x, "avg_pool", x.shape[1:3]), "conv"),
    "squeezing": (lambda x: x * jax.nn.sigmoid(x.mean((1, 2), keepdims=True)), "sums"),
    "group norm": (group_norm, "moments"),
    "layer norm": (lambda x: jax.nn.standardize(x, -1), "layer_norm"),
    "linear": (lambda x: resized(x, "linear", 2 * x.shape[1], x.shape[2] + 3), "resize"),
    "to a fixed size": (lambda x: resized(x, "cubic", 4, 5), "resize"),
    "nearest": (lambda x: resized(x, "nearest", 2 * x.shape[1], 2 * x.shape[2]), "resize"),
    "repeat": (lambda x: x.repeat(2, 1).repeat(3, 2), "resize"),
    "pixel shuffle": (
        lambda x: einops.rearrange(x, "n h w (c i j) -> n (h i) (w j) c", i=2, j=2),
        "depth_to_space",
    ),
    "crops": (
        lambda x: jnp.concatenate(
            [lax.slice_in_dim(x, 1, None, axis=1), jnp.flip(x, 2)[:, :-1]], -1
        )[:, :, -3:],
        "slice",
    ),
    "pads": (
        lambda x: jnp.concatenate([x, jnp.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)])], 1),
        "pad",
    ),
    "loops": (lambda x: jnp.tanh(x) / (1 + jnp.abs(x * x[:, :1])), "conv"),
    "attention": (attended, "attention"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_between_convolutions(name, lowering):
    layer, stage = IMAGES[name]

    def network(x, scale):
        return conv(layer(conv(x, 32) * scale), 5)

    sizes = {1: [9, 4, 6], 2: [8, 7, 3]}
    program = assert_as_cropped(network, (3, 9, 8, 3), sizes, normal(32), minimum={1: 3, 2: 3})
    if lowering == "native":
        assert "sized stages" in custom_calls(*program())
        found = {each for row in rows(*program()) for each in (row["operation"], *row["fused"])}
        assert stage in found and "lax_conv" not in found


# Each keeps an empty example empty.
STEPS = [
    lambda x, w: conv(x, 20, stride=2),
    lambda x, w: jax.nn.relu(conv(x, 24) * w),
    lambda x, w: x + conv(x, x.shape[-1], feature_group_count=x.shape[-1]),
    lambda x, w: conv(x, 16, taps=2, padding="VALID"),
    lambda x, w: pooled(x, "max_pool", (2, 2), (2, 1), "SAME"),
    lambda x, w: x.at[..., 0].multiply(w)[:, ::-1],
    lambda x, w: x[:, :, ::2],
    lambda x, w: x - w * x.sum((1, 2), keepdims=True) / 9,
    lambda x, w: jax.nn.softmax(x * w, 2),
    lambda x, w: jnp.concatenate([x, jnp.sin(x)], 1),
    lambda x, w: jnp.concatenate([x, x * w], -1),
    lambda x, w: x.swapaxes(1, 2),
    lambda x, w: x.reshape(x.shape[0], -1, x.shape[3]).cumsum(1).reshape(x.shape) / 4,
    lambda x, w: x.repeat(2, 2),
    lambda x, w: x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1),
    lambda x, w: x * jnp.cos(jnp.arange(x.shape[2])[:, None] / x.shape[1]),
]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 10))]
)
def test_random_programs(seed):
    generator = np.random.default_rng(seed)
    chosen, (height, width) = generator.choice(len(STEPS), 5), generator.integers(5, 11, 2).tolist()

    def program(x, w):
        x = conv(x, 20)
        for index in chosen:
            x = STEPS[index](x, w)
        return x

    sizes = {1: [height, 1, 0, int(generator.integers(2, height))], 2: [width, 3, 4, width - 1]}
    found = assert_as_cropped(program, (4, height, width, 3), sizes, np.float32(0.8))
    assert "sized stages" in custom_calls(*found())


def test_reductions_of_nothing_are_those_of_the_methods():
    xb = jb.with_sizes(normal(2, 5, 3), {1: [0, 2]})
    found = jb.apply(lambda x: (x.sum(1), x.mean(1), x.max(1), x.min(1)), xb)
    np.testing.assert_allclose(found, (xb.sum(1), xb.mean(1), xb.max(1), xb.min(1)), 1e-6)


def test_a_loop_may_run_as_often_as_the_size_says():
    def total(x):
        return lax.while_loop(
            lambda state: state[0] < length(x),
            lambda state: (state[0] + 1, state[1] + x[:, state[0]]),
            (0, jnp.zeros((x.shape[0], 3))),
        )[1]

    xb = jb.with_sizes(normal(2, 5, 3), {1: [4, 2]})
    np.testing.assert_allclose(jb.apply(total, xb), xb.sum(1), 1e-5)
