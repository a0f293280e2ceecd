"""A program means what JAX's settings said while it was traced, whenever it is lowered."""

import contextlib
import re

import jax
import numpy as np
import pytest
from flax import linen
from nn_support import assert_close, dense_conv, integers, loss
from support import lowered_for

import jax_blocked as jb

X, KERNEL = integers(1, 4, 4, 20), integers(2, 2, 20, 3)


def precisions(text):
    return set(re.findall(r"precision (\w+)", text))


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(loss(f), (0, 1))])
@pytest.mark.parametrize("setting", ["highest", "high", None])
def test_precision_is_read_while_tracing(transform, setting):
    def conv(x, kernel):
        with jax.default_matmul_precision(setting):
            return jb.nn.conv(x, kernel).to_dense()

    expected = {(setting or "default").upper()}
    assert precisions(lowered_for("tpu", transform(conv), X, KERNEL)) == expected
    with jax.default_matmul_precision("highest" if setting is None else None):
        assert precisions(lowered_for("tpu", transform(conv), X, KERNEL)) == expected


@pytest.mark.parametrize("precision", ["highest", jax.lax.Precision.HIGH, ["high", "high"]])
def test_a_given_precision_reaches_the_gradients(precision):
    def conv(x, kernel):
        return jb.nn.conv(x, kernel, precision=precision).to_dense()

    with jax.default_matmul_precision("bfloat16"):
        text = lowered_for("tpu", jax.grad(loss(conv), (0, 1)), X, KERNEL)
    assert precisions(text) == {"HIGHEST" if precision == "highest" else "HIGH"}


def pooled_conv(x, kernel):
    return jb.nn.avg_pool(jb.nn.conv(x, kernel), 2).to_dense()


def test_x64_may_end_before_lowering():
    x, kernel = X.astype(np.float64) + 2**-40, KERNEL.astype(np.float64)
    with jax.enable_x64():
        traced = jax.jit(pooled_conv).trace(x, kernel)
        expected = linen.avg_pool(dense_conv(x, kernel), (2, 2))
    compiled = traced.lower().compile()
    with jax.enable_x64():
        assert_close(compiled(x, kernel), expected, 1e-14)


@pytest.mark.parametrize("portable", [False, True])
def test_strict_promotion_at_lowering_changes_nothing(portable):
    with jb.portable() if portable else contextlib.nullcontext():
        traced = jax.jit(jax.grad(loss(pooled_conv))).trace(X, KERNEL)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        compiled = traced.lower().compile()
    dense = loss(lambda x, kernel: linen.avg_pool(dense_conv(x, kernel), (2, 2)))
    assert_close(compiled(X, KERNEL), jax.grad(dense)(X, KERNEL))
