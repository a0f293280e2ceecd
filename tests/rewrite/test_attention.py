"""Attention under `optimize`, however it is spelled, against the plain program."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from nn_support import assert_close
from rewrite_support import normal, steps, with_gradients
from support import custom_calls, tasks_of_loops, tuned

import jax_blocked as jb

pytestmark = pytest.mark.usefixtures("on_cpu", "small_products")
B, T, S, H, D = 2, 21, 70, 4, 16
Q, K, V = normal(B, T, H, D), normal(B, S, H, D, seed=1), normal(B, S, H, D, seed=2)
ROWS, COLS = np.arange(T)[:, None], np.arange(S)
PADDING = np.array([[S], [20]]) > COLS
SCATTERED = normal(B, H, T, S) > 0
LEAST = np.finfo("f4").min


def written(q, k, v, change=lambda s: s, after=lambda p: p):
    scores = change(jnp.einsum("bthd,bshd->bhts", q, k) / np.sqrt(D).item())
    return jnp.einsum("bhts,bshd->bthd", after(jax.nn.softmax(scores)), v)


def changed(change, **options):
    return functools.partial(written, change=change, **options)


def from_scratch(q, k, v):
    q, k, v = (x.swapaxes(1, 2).reshape(B * H, -1, D) for x in (q, k, v))
    scores = (k @ q.mT).mT * 0.25
    powers = jnp.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def cached(q, k, v):
    k, v = (lax.dynamic_update_slice(x, q[:, :1], (0, 40, 0, 0)) for x in (k, v))
    return jax.nn.dot_product_attention(q[:, 1:2], k, v, mask=(jnp.arange(S) <= 40)[None])


def causal():
    return jnp.tril(jnp.ones((T, S)), 3)


def distance():
    return jnp.arange(T)[:, None] - jnp.arange(S)


attend = jax.nn.dot_product_attention
SPELLINGS = {
    "jax": attend,
    "jax, causal": functools.partial(attend, is_causal=True, scale=0.5),
    "jax, window": functools.partial(attend, local_window_size=(3, 20)),
    "jax, lengths": functools.partial(attend, key_value_seq_lengths=jnp.array([S, 17])),
    "jax, bias and mask": functools.partial(attend, bias=normal(1, H, T, S), mask=SCATTERED),
    "jax, grouped": lambda q, k, v: attend(q, k[:, :, :2], v[:, :, :2], bias=normal(1, H, 1, S)),
    "jax, one head of keys": lambda q, k, v: attend(q, k[:, :, :1], v[:, :, :1], is_causal=True),
    "jax, no batch": lambda q, k, v: attend(q[0], k[0], v[0]),
    "jax, mapped": jax.vmap(functools.partial(attend, is_causal=True)),
    "a cache": cached,
    "grouped against a cache": lambda q, k, v: attend(q[:, :1], k[:, :, :2], v[:, :, :2]),
    "linen": functools.partial(linen.dot_product_attention, mask=PADDING[:, None, None]),
    "nnx, grouped": lambda q, k, v: nnx.dot_product_attention(
        q, k[:, :, 2:], v[:, :, 2:], dropout_rate=0.1, deterministic=True
    ),
    "written": written,
    "from scratch": from_scratch,
    "repeated keys": lambda q, k, v: written(q, *(x[:, :, :2].repeat(2, 2) for x in (k, v))),
    "odd widths": lambda q, k, v: written(q[..., :7], k[..., :7], v[..., :13]),
    "one head": lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
    "pixels": lambda q, k, v: jnp.einsum(
        "bxyhs,bshd->bxyhd",
        jax.nn.softmax(jnp.einsum("bxyhd,bshd->bxyhs", q.reshape(B, 3, 7, H, D), k)),
        v,
    ),
    "zeros hide": changed(lambda s: jnp.where(causal() == 0, -jnp.inf, s)),
    "-inf is added": changed(lambda s: s + jnp.triu(jnp.full((T, S), -jnp.inf), 1)),
    "-1e9 is added": changed(lambda s: s + (1 - causal()) * -1e9),
    "padding is added": changed(lambda s: (1 - PADDING[:, None, None]) * LEAST + s),
    "two masks": changed(lambda s: jnp.where(SCATTERED, jnp.where(causal(), s, -1e4), -1e9)),
    "a mask and then a bias": changed(
        lambda s: jnp.where(causal(), s, -2000) + 40.0 * COLS.astype("f4")
    ),
    "either hides": changed(
        lambda s: jnp.where((jnp.arange(S) > ROWS + 9) | ~PADDING[:, None, None], LEAST, s)
    ),
    "segments": changed(lambda s: jnp.where(jnp.asarray(ROWS % 3) == COLS % 3, s, LEAST)),
    "a scale for each head": changed(lambda s: s * normal(H, 1, 1)),
    "a distance is subtracted": changed(lambda s: s - normal(H, 1, 1) * jnp.abs(ROWS - COLS) / 9),
    "a bias from a call": changed(lambda s: s + jax.nn.softplus(jnp.asarray(normal(S)))),
    "a mask from a split": changed(lambda s: jnp.where(jnp.split(normal(2, S), 2)[1] > 0, s, -1e9)),
    "a computed fill": changed(lambda s: jnp.where(causal(), s, -9e15 * jnp.ones_like(s))),
    "a band": changed(lambda s: jnp.where(abs(distance()) <= 5, s, LEAST)),
    "outside a band": changed(lambda s: jnp.where(abs(distance()) < 3, LEAST, s)),
    "a sliding window": changed(
        lambda s: jnp.where((distance() < 4) & (distance() >= -30), s, LEAST)
    ),
    "heads that share keys and a bias": lambda q, k, v: jnp.einsum(
        "bhts,bsd->bhtd",
        jax.nn.softmax(jnp.einsum("bhtd,bsd->bhts", q.swapaxes(1, 2), k[:, :, 0]) + normal(T, S)),
        v[:, :, 0],
    ),
    "dropout": functools.partial(written, after=lambda p: jnp.where(SCATTERED, p / 0.5, 0)),
}


def assert_attends(function, *arguments, tolerance=2e-5):
    fast = jb.optimize(function)
    expected = with_gradients(function)(*arguments)
    assert "attention" in custom_calls(fast, *arguments)
    assert_close(jax.jit(fast)(*arguments), expected[0], tolerance)
    assert "attention_grad" in custom_calls(with_gradients(fast), *arguments)
    assert_close(with_gradients(fast)(*arguments), expected, tolerance)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_programs_values_and_gradients(name):
    with tuned(attention_queries=12):
        assert_attends(SPELLINGS[name], Q, K, V)


def nnx_layer():
    layer = nnx.MultiHeadAttention(H, 64, decode=False, rngs=nnx.Rngs(0))
    present = jnp.arange(40) < jnp.array([[40], [9]])
    return lambda x: layer(
        x,
        mask=nnx.combine_masks(
            nnx.make_causal_mask(present), nnx.make_attention_mask(present, present)
        ),
    )


def linen_layer():
    layer = linen.MultiHeadDotProductAttention(2)
    variables = layer.init(jax.random.key(0), jnp.ones((1, 1, 64)))
    return lambda x: layer.apply(variables, x, 2 * x[:, 3:])


def equinox_layer():
    layer = eqx.nn.MultiheadAttention(H, 64, key=jax.random.key(0))
    return jax.vmap(lambda x: layer(x, x, x, jnp.tril(jnp.ones((40, 40), bool))))


def keras_layer(make):
    layer = make()
    layer(*[np.ones((1, 2, 64), "f4")] * 2)
    return lambda x: layer(x, x, use_causal_mask=True)


@pytest.mark.parametrize(
    "make",
    [
        nnx_layer,
        linen_layer,
        equinox_layer,
        lambda: keras_layer(lambda: keras.layers.MultiHeadAttention(H, D)),
        lambda: keras_layer(lambda: keras.layers.GroupQueryAttention(D, H, 2, dropout=0.1)),
    ],
    ids=["nnx", "linen", "equinox", "keras", "keras grouped"],
)
def test_a_layers_heads_need_no_move(make):
    layer, x = make(), normal(B, 40, 64)
    found = [step.split("+")[0] for step in steps(layer, x)]
    assert found[found.index("attention") + 1 :] == ["conv", "reorder"]
    assert found.count("conv") == 4 and found[found.index("attention") - 1] in ("conv", "reshape")
    assert_attends(layer, x)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (lambda p: (p @ v[0, :, 0], p))(jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T)),
        lambda q, k, v: (lambda s: (jax.nn.softmax(s) @ v[0, :, 0], s))(q[0, :, 0] @ k[0, :, 0].T),
        lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T, 0) @ v[0, :, 0],
        changed(lambda s: jnp.tanh(s)),
        changed(lambda s: 1 / s),
        changed(lambda s: s[::-1]),
        functools.partial(written, after=lambda p: p + 0.5),
        functools.partial(written, after=lambda p: p.reshape(B, H, S, T).mT),
    ],
)
def test_what_reads_the_scores_or_has_another_formula_stays(function):
    assert "attention" not in custom_calls(jb.optimize(function), Q, K, V)
    assert_close(jax.jit(jb.optimize(function))(Q, K, V), jax.jit(function)(Q, K, V), 1e-5)


def test_a_softmax_with_a_rule_of_its_own_stays():
    soften = jax.custom_jvp(
        lambda s: (
            jnp.exp(s - s.max(-1, keepdims=True))
            / jnp.exp(s - s.max(-1, keepdims=True)).sum(-1, keepdims=True)
        )
    )
    soften.defjvps(lambda ds, _, s: ds)
    function = jb.optimize(lambda q, k, v: soften(q @ k.mT) @ v)
    assert "attention" not in custom_calls(function, *(x.swapaxes(1, 2) for x in (Q, K, V)))


def put(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def masked(fill):
    """The third query sees nothing, and no query the last half of the keys."""
    return changed(lambda s: jnp.where((ROWS != 2) & (jnp.arange(S) < 35), s, fill))


@pytest.mark.parametrize(
    ("function", "q", "k", "v"),
    [
        (masked(LEAST), Q, K, V),
        (masked(-np.inf), Q, K, V),
        (masked(-1e9), Q * 1e5, -abs(K) * 1e5, V),
        (changed(lambda s: jnp.where(causal(), s, -1e9)), abs(Q) * 1e5, -abs(K) * 1e5, V),
        (written, np.round(Q * 4) * 2.0**50, np.round(K * 4) * 2.0**50, V),
        (written, Q, K, np.full_like(V, 3e38)),
        (written, put(Q, (0, 1, 2, 3), np.inf), K, V),
        (written, abs(Q), put(K, (0, 1, 2, 3), -np.inf), V),
        (written, Q, put(K, (1, 69, 0, 0), np.nan), V),
        (written, Q, K, put(V, (1, 69, 0, 0), np.inf)),
        (masked(LEAST), Q, put(K, (slice(None), 36), np.nan), V),
        (written, Q[:, :1], K, V),
    ],
    ids=[
        *("a row masked whole", "the same by -inf", "scores around the mask's", "scores under it"),
        *("huge scores", "huge values", "an infinite query", "a key of -inf", "NaN in a key"),
        *("an infinite value", "NaN in a masked key", "one query"),
    ],
)
def test_the_edges_are_the_programs(function, q, k, v, isa):
    assert "attention" in custom_calls(jb.optimize(function), q, k, v)
    found, expected = jax.jit(jb.optimize(function))(q, k, v), jax.jit(function)(q, k, v)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_one_token_gives_its_value():
    np.testing.assert_array_equal(
        jax.jit(jb.optimize(attend))(Q[:, :1], K[:, :1], V[:, :1]), V[:, :1]
    )


def test_no_bit_depends_on_a_later_token_or_another_example(isa):
    fast = jax.jit(jb.optimize(functools.partial(attend, is_causal=True)))
    later = [put(put(x, (0, slice(9, None)), 1e18), 1, np.nan) for x in (Q, K, V)]
    np.testing.assert_array_equal(fast(*later)[0, :9], fast(Q, K, V)[0, :9])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["linen", "odd widths", "dropout"])
def test_narrow_types_are_as_near_as_stock(name, dtype, isa):
    function, narrow = (
        SPELLINGS[name],
        [x[:, :-1].astype(dtype) if name == "odd widths" else x.astype(dtype) for x in (Q, K, V)],
    )
    exact = jax.jit(function)(*(x.astype("f4") for x in narrow))
    assert "attention" in custom_calls(jb.optimize(function), *narrow)
    ours, stock = (jax.jit(f)(*narrow) for f in (jb.optimize(function), function))
    assert ours.dtype == dtype
    assert np.linalg.norm(ours.astype("f4") - exact) <= np.linalg.norm(stock.astype("f4") - exact)


@pytest.mark.parametrize(("dtype", "fill"), [(jnp.float16, -6e4), (jnp.bfloat16, -1e4)])
def test_a_narrow_bias_absorbs_the_scores_of_a_row_that_it_masks_whole(dtype, fill, isa):
    function = changed(lambda s: s + np.where(ROWS + 0 * COLS == 2, fill, 0).astype(dtype))
    q, k, v = (x.astype(dtype) for x in (Q, K, V))
    assert "attention" in custom_calls(jb.optimize(function), q, k, v)
    found = jax.jit(jb.optimize(function))(q, k, v)[:, 2]
    np.testing.assert_allclose(found.astype("f4"), V.mean(1), atol=5e-3)


def test_a_fill_that_its_type_cannot_hold_is_infinite():
    def function(q, k, v):
        scores = jnp.where(ROWS != 2, q[0, :, 0] @ k[0, :, 0].T, LEAST).astype(jnp.bfloat16)
        return jax.nn.softmax(scores) @ v[0, :, 0].astype(jnp.bfloat16)

    assert "attention" in custom_calls(jb.optimize(function), Q, K, V)
    assert (jnp.isnan(jax.jit(jb.optimize(function))(Q, K, V)) == (ROWS == 2)).all()


def test_a_derivative_exports_with_a_symbolic_batch():
    def function(transform):
        return jax.jit(lambda q: jax.jvp(transform(lambda q: attend(q, q, q)), [q], [q]))

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {T}, {H}, {D}"), "float32")
    exported = jax.export.export(function(jb.optimize), disabled_checks=jb.export_checks())(shape)
    assert_close(exported.call(Q), function(jax.jit)(Q), 1e-4)


def temporaries(function, *shapes, dtypes=()):
    arrays = map(jax.ShapeDtypeStruct, shapes, [*dtypes, *["float32"] * len(shapes)])
    return jax.jit(function).lower(*arrays).compile().memory_analysis().temp_size_in_bytes


LONG = 1, 2048, 1, 16


@pytest.mark.parametrize("x64", [False, True])
def test_a_window_never_becomes_a_matrix(x64):
    def function(x):
        steps = jnp.arange(2048)
        return attend(x, x, x, mask=(abs(steps[:, None] - steps) < 9)[None], is_causal=True)

    with jax.enable_x64(x64):
        assert temporaries(jb.optimize(function), LONG) < 1 << 20


def test_large_operands_are_read_where_they_lie():
    def given(mask, x):
        return attend(x, x, x, mask=mask)

    def turned(q, k, v):
        return jax.nn.softmax(q @ k) @ v

    assert temporaries(jb.optimize(given), (1, 1, 2048, 2048), LONG, dtypes=[bool]) < 1 << 20
    assert temporaries(jb.optimize(turned), (8, 1, 64), (8, 64, 4096), (8, 4096, 64)) < 1 << 20


@pytest.mark.parametrize(("key_heads", "threads"), [(1, 16), (2, 16), (4, 6), (2, 64)])
def test_the_gradient_of_few_heads_divides(key_heads, threads):
    function = functools.partial(attend, is_causal=True)
    arguments = normal(1, 200, H, D), K[:1, :, :key_heads], V[:1, :, :key_heads]
    found, tasks = tasks_of_loops(threads, with_gradients(jb.optimize(function)), *arguments)
    assert min(tasks[-2:]) >= min(threads, 20)
    assert_close(found, with_gradients(function)(*arguments), 2e-5)


def test_other_derivatives_and_transformations():
    def function(q, k, v, bias):
        return attend(q, k, v, bias, is_causal=True)

    arguments = Q, K, V, normal(1, H, T, S)
    for transform in (
        with_gradients,
        lambda f: lambda *xs: jax.jvp(f, xs, xs),
        lambda f: jax.grad(
            lambda q, *xs: (jax.grad(lambda q: (f(q, *xs) ** 2).sum())(q) ** 2).sum()
        ),
        lambda f: lambda q, *xs: jax.vmap(lambda q: f(q, *xs))(jnp.stack([q, -q])),
        lambda f: lambda *xs: jax.vmap(lambda bias: f(*xs[:3], bias))(jnp.stack([xs[3], -xs[3]])),
        lambda f: with_gradients(jax.checkpoint(f)),
    ):
        fast = transform(jb.optimize(function))
        assert "attention" in custom_calls(fast, *arguments)
        assert_close(jax.jit(fast)(*arguments), jax.jit(transform(function))(*arguments), 1e-4)


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(lambda x: f(x).sum())])
def test_memory_is_linear_in_the_tokens(transform):
    def function(x):
        present = x[:, :, 0, 0] > 0
        masks = nnx.make_causal_mask(present), nnx.make_attention_mask(present, present)
        return linen.dot_product_attention(x, 2 * x, x + 1, mask=nnx.combine_masks(*masks))

    for tokens in 1500, 15000:
        x = jax.ShapeDtypeStruct((1, tokens, 2, 64), "float32")
        compiled = jax.jit(transform(jb.optimize(function))).lower(x).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 8 * 4 * x.size
