"""What fold_batch_norm keeps, and what it refuses."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from nn_support import assert_close, integers

import jax_blocked.nnx as jbx

X = integers(1, 3, 3, 4)


def layers(module=jbx, conv=None, norm=None):
    rngs = nnx.Rngs(0)
    norm = module.BatchNorm(6, use_running_average=True, **(norm or {}), rngs=rngs)
    norm.mean[...], norm.var[...] = jnp.linspace(-1, 1, 6), jnp.linspace(0.3, 2, 6)
    return module.Conv(4, 6, (2, 2), **(conv or {}), rngs=rngs), norm


HALF, HALF_PARAMETERS = {"dtype": jnp.bfloat16}, {"param_dtype": jnp.bfloat16}


@pytest.mark.parametrize("of_conv", [{}, HALF, HALF_PARAMETERS, HALF | HALF_PARAMETERS], ids=str)
@pytest.mark.parametrize("of_norm", [{}, HALF, HALF_PARAMETERS], ids=str)
def test_the_result_has_the_dtype_of_the_two_layers(of_conv, of_norm):
    folded = jbx.fold_batch_norm(*layers(jbx, of_conv, of_norm))
    conv, norm = layers(nnx, of_conv, of_norm)
    rounds = "dtype" in of_conv | of_norm
    assert_close(nnx.jit(jbx.Conv.__call__)(folded, X), norm(conv(X)), 2e-2 if rounds else 1e-6)


def test_variables_keep_their_type_and_metadata():
    class Frozen(nnx.Param):
        pass

    options = {"kernel_metadata": {"tag": "k"}, "use_bias": False}
    conv, norm = layers(jbx, options, {"bias_metadata": {"tag": "b"}})
    conv.kernel = Frozen(conv.kernel[...], **conv.kernel.get_metadata())
    folded = jbx.fold_batch_norm(conv, norm)
    assert (type(folded.kernel), folded.kernel.tag, folded.bias.tag) == (Frozen, "k", "b")
    assert_close(folded(X), np.asarray(norm(conv(X))))


@pytest.mark.parametrize("module", [jbx, nnx])
@pytest.mark.parametrize("which", [0, 1], ids=["Conv", "BatchNorm"])
def test_subclasses(module, which):
    pair = layers(module)
    expected, base = np.asarray(pair[1](pair[0](X))), type(pair[which])
    object.__setattr__(pair[which], "__class__", type("Renamed", (base,), {}))
    assert_close(jbx.fold_batch_norm(*pair)(X), expected)
    object.__setattr__(pair[which], "__class__", type("Own", (base,), {"__call__": lambda _, x: x}))
    with pytest.raises(TypeError, match="Own has its own __call__"):
        jbx.fold_batch_norm(*pair)


@pytest.mark.parametrize("getter", ["get_value", "__getitem__"])
def test_variables_that_change_what_is_read_are_refused(getter):
    def doubled(self, *args, **options):
        return 2 * getattr(nnx.Param, getter)(self, *args, **options)

    conv, norm = layers()
    conv.kernel = type("Doubled", (nnx.Param,), {getter: doubled})(conv.kernel[...])
    with pytest.raises(TypeError, match="own get_value"):
        jbx.fold_batch_norm(conv, norm)


def test_a_norm_with_its_own_promotion_is_refused():
    with pytest.raises(TypeError, match="promote_dtype"):
        jbx.fold_batch_norm(*layers(nnx, norm={"promote_dtype": lambda arrays, dtype: arrays}))
