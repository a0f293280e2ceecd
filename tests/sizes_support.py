"""Compares `apply` on run-time sizes with the plain function on each cropped example."""

import jax
import jax.numpy as jnp
import numpy as np
from rewrite_support import normal

import jax_blocked as jb


def with_nan_beyond(x, sizes):
    """Each size has one entry for each example."""
    x = np.array(x)
    for axis, column in sizes.items():
        for example, size in zip(x, column):
            np.moveaxis(example, axis - 1, 0)[size:] = np.nan if x.dtype.kind in "fV" else -77
    return x


def crop(x, sizes, example):
    cuts = (slice(sizes[axis][example] if axis in sizes else None) for axis in range(1, x.ndim))
    return x[slice(example, example + 1), *cuts]


def bounded(x, sizes, **options):
    shape = (-1, *[1] * (min(sizes) - 1))
    return jb.with_sizes(
        x, {a: jnp.reshape(jnp.asarray(n), shape) for a, n in sizes.items()}, **options
    )


def results_of(tree):
    return jax.tree.leaves(tree, is_leaf=lambda y: isinstance(y, jb.BlockedArray))


def _pattern(y):
    """A cotangent that is the same for an element in any batch and at any extent."""
    phase = sum(axis * np.indices(y.shape, sparse=True)[axis] for axis in range(y.ndim))
    return np.broadcast_to(np.cos(0.7 * phase + 1), y.shape).astype(y.dtype)


def _with_gradients(function):
    def loss(*arguments):
        results = results_of(function(*arguments))
        dense = (jb.to_dense(y) for y in results if jnp.issubdtype(y.dtype, jnp.floating))
        return sum((y * _pattern(y)).astype(jnp.float32).sum() for y in dense), results

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))


def assert_near(found, expected, tolerance):
    expected, found = (np.asarray(x, np.float64) for x in (expected, found))
    assert found.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)


def example_of(y, example):
    if not isinstance(y, jb.BlockedArray):
        return np.asarray(y)[example : example + 1]
    ends = (np.asarray(n)[example].min() if np.ndim(n) else n for n in y.sizes[1:])
    return np.asarray(y.to_dense())[slice(example, example + 1), *map(slice, ends)]


def assert_as_cropped(function, x, sizes, weights=(), *, minimum=None, tolerance=1e-4):
    """`function(x, weights)`, in values and in gradients. An empty example must give nothing."""
    x = normal(*x) if isinstance(x, tuple) else x

    def ours(x, weights, sizes):
        return jb.apply(lambda x: function(x, weights), bounded(x, sizes, minimum=minimum))

    given = with_nan_beyond(x, sizes), weights, {a: np.int32(n) for a, n in sizes.items()}
    (dx, dweights), results = _with_gradients(ours)(*given)
    totals, plain = jax.tree.map(np.zeros_like, weights), _with_gradients(function)
    expected_dx = np.zeros(x.shape, np.float64)
    for example in range(len(x)):
        if not (cropped := crop(x, sizes, example)).size:
            assert all(example_of(y, example).size == 0 for y in results)
            continue
        (part, dpart), expected = plain(cropped, weights)
        totals = jax.tree.map(np.add, totals, dpart)
        crop(expected_dx, sizes, example)[...] = part if x.dtype.kind in "fV" else 0
        for y, wanted in zip(results, expected, strict=True):
            assert y.dtype == wanted.dtype
            assert_near(example_of(y, example), wanted, tolerance)
    if x.dtype.kind in "fV":
        assert_near(dx, expected_dx, tolerance)
    if leaves := jax.tree.leaves(totals):  # Some are 0 but for rounding.
        both = (
            np.concatenate([np.ravel(x) for x in side])
            for side in (jax.tree.leaves(dweights), leaves)
        )
        assert_near(*both, tolerance)
    return lambda: (ours, *given)
