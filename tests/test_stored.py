"""What a release stored still opens, and means the same."""

import inspect
import pickle

import jax
import numpy as np
import oracle
import orbax.checkpoint as ocp
import pytest
import stored_objects
import stored_programs
from flax import linen, nnx, serialization
from nn_support import assert_close, dense_conv, integers, with_gradients
from oracle import counting
from stored_programs import FIXTURES
from support import assert_stores, run_python

import jax_blocked as jb


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}_v1.pickle").read_bytes())


def assert_are_the_stored_arrays(arrays):
    assert_stores(arrays["blocked"], counting(2, 6, 5), "aBc4b")
    assert arrays["ragged"].shape == (2, jb.Bounded(1, 6), 5)
    assert arrays["ragged"].sizes[1].tolist() == [6, 2]
    present = (np.arange(6) < np.array([[6], [2]]))[..., None]
    oracle.assert_same_bits(arrays["ragged"].to_dense(), counting(2, 6, 5) * present)


def assert_is_the_stored_model(model):
    x = integers(2, 7, 7, 3)
    assert_close(model(x), stored_objects.filled(stored_objects.model(linen, nnx))(x))


@pytest.mark.parametrize("name", ["treedefs", "functions"])
@pytest.mark.slow
@pytest.mark.any_jax
def test_pickles_import_what_they_need(name):
    path = FIXTURES / f"{name}_v1.pickle"
    program = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb')))"
    assert "BlockedArray" in run_python("-c", program)


def test_treedefs():
    treedef, arrays = unpickled("treedefs"), stored_objects.arrays()
    assert treedef == jax.tree.structure(arrays)
    assert_are_the_stored_arrays(treedef.unflatten(jax.tree.leaves(arrays)))


def test_errors():
    found = [(type(error), str(error)) for error in unpickled("errors")]
    assert found == [(jb.LayoutError, "a layout"), (jb.ShapeError, "a shape")]


def test_functions():
    stored, current = unpickled("functions"), stored_objects.public_functions()
    assert stored == {name: current[name] for name in stored}
    assert sum(map(inspect.isfunction, stored.values())) == 30


def test_layers_with_run_time_sizes(on_cpu):
    exported = jax.export.deserialize(bytearray((FIXTURES / "ragged_v2.jaxexport").read_bytes()))
    x, kernel, lengths = counting(3, 7, 3), np.abs(integers(3, 3, 4)) + 1, np.int32([7, 1, 4])

    def on_crops(x, kernel):
        ys = (dense_conv(x[i : i + 1, :n], kernel, strides=(2,)) for i, n in enumerate(lengths))
        sums = ((linen.max_pool(y, (2,), padding="SAME") + y)[..., 1:].sum(1) for y in ys)
        return jax.numpy.concatenate(list(sums))

    found, expected = (
        with_gradients(function)(integers(3, 3), x, kernel)
        for function in (lambda *both: exported.call(*both, lengths), on_crops)
    )
    assert_close(found, expected)


def test_an_optimized_network(on_cpu):
    exported = jax.export.deserialize(bytearray((FIXTURES / "mobile_v2.jaxexport").read_bytes()))
    assert all(
        name in exported.mlir_module() for name in ("chain_v1", "blocked_kernel", "winograd")
    )
    x = np.sin(counting(2, 3, 32, 32), dtype=np.float32)
    assert_close(exported.call(x), stored_programs.mobile(x), 1e-4)


def test_explanation():
    expected = jb.explain(jb.to_dense, stored_objects.arrays()["blocked"])
    assert str(unpickled("explanation")) == str(expected)
    assert '"bytes_moved": 240' in unpickled("explanation").to_json()


@pytest.mark.parametrize("library", [0, 1], ids=["nnx", "linen"])
def test_layout_layers(library):
    y = x = counting(2, 3, 2, 6)
    for layer in unpickled("layout_layers")[library]:
        y = layer.apply({}, y) if library else layer(y)
    oracle.assert_same_bits(y, oracle.shuffle(x, 2, 3).reshape(2, -1))


def test_model():
    assert_is_the_stored_model(unpickled("model"))


def test_flax_state():
    state, model = unpickled("state"), stored_objects.model()
    nnx.update(model, state["model"])
    assert_is_the_stored_model(model)
    assert_are_the_stored_arrays(state["packed"].get_value())


def test_flax_serialization():
    target = jax.eval_shape(stored_objects.arrays)
    content = (FIXTURES / "arrays_v1.msgpack").read_bytes()
    assert_are_the_stored_arrays(serialization.from_bytes(target, content))


def test_orbax_checkpoint():
    model = stored_objects.model()
    target = {"model": nnx.state(model), **stored_objects.arrays()}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(
            FIXTURES / "checkpoint_v1", jax.tree.map(jax.numpy.zeros_like, target)
        )
    nnx.update(model, restored["model"])
    assert_is_the_stored_model(model)
    assert_are_the_stored_arrays(restored)
