"""What a release stored still opens, and means the same."""

import inspect
import json
import pickle

import jax
import numpy as np
import oracle
import orbax.checkpoint as ocp
import pytest
import stored_calls
import stored_objects
import stored_programs
from flax import linen, nnx, serialization
from nn_support import assert_close, dense_conv, integers, with_gradients
from oracle import counting
from stored_programs import FIXTURES, stored_export
from support import AVAILABLE_ISAS, assert_stores, capped_to, run_python

import jax_blocked as jb

each_release = pytest.mark.parametrize("release", ["v1", "2825772"])


def unpickled(name, release="v1"):
    return pickle.loads((FIXTURES / f"{name}_{release}.pickle").read_bytes())


def assert_are_the_stored_arrays(arrays):
    assert_stores(arrays["blocked"], counting(2, 6, 5), "aBc4b")
    assert arrays["ragged"].shape == (2, jb.Bounded(1, 6), 5)
    assert arrays["ragged"].sizes[1].tolist() == [6, 2]
    present = (np.arange(6) < np.array([[6], [2]]))[..., None]
    oracle.assert_same_bits(arrays["ragged"].to_dense(), counting(2, 6, 5) * present)


def assert_is_the_stored_model(model):
    x = integers(2, 7, 7, 3)
    assert_close(model(x), stored_objects.filled(stored_objects.model(linen, nnx))(x))


@pytest.fixture(scope="module")
def recorded():
    with np.load(stored_calls.RESULTS) as file:
        return dict(file)


@pytest.mark.parametrize("name", stored_calls.CALLS)
def test_a_custom_call_gives_what_it_gave(name, recorded, on_cpu):
    run = stored_calls.CALLS[name].compiled()
    for isa in AVAILABLE_ISAS:
        with capped_to(isa):
            assert_close(run(), recorded[name])


def test_no_recorded_call_is_left_out(recorded):
    assert recorded.keys() == stored_calls.CALLS.keys()
    assert len({call.target for call in stored_calls.CALLS.values()}) == 28


@pytest.mark.parametrize(
    ("message", "outcome"),
    [
        ("seems to be older than the 6-month backward-compatibility window", pytest.skip.Exception),
        ("Cannot deserialize PyTreeDef containing an unregistered type", ValueError),
    ],
)
def test_only_its_age_excuses_an_export(message, outcome, monkeypatch):
    def refuse(content):
        raise ValueError(message)

    monkeypatch.setattr(jax.export, "deserialize", refuse)
    with pytest.raises((pytest.skip.Exception, ValueError), match=message) as raised:
        stored_export("pack_v1")
    assert raised.type is outcome


@pytest.mark.parametrize("name", ["treedefs_v1", "functions_v1", "functions_2825772"])
@pytest.mark.slow
@pytest.mark.any_jax
def test_pickles_import_what_they_need(name):
    path = FIXTURES / f"{name}.pickle"
    program = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb')))"
    assert "BlockedArray" in run_python("-c", program)


def test_treedefs():
    treedef, arrays = unpickled("treedefs"), stored_objects.arrays()
    assert treedef == jax.tree.structure(arrays)
    assert_are_the_stored_arrays(treedef.unflatten(jax.tree.leaves(arrays)))


def test_errors():
    found = [(type(error), str(error)) for error in unpickled("errors")]
    assert found == [(jb.LayoutError, "a layout"), (jb.ShapeError, "a shape")]


@pytest.mark.parametrize(("release", "count"), [("v1", 30), ("2825772", 43)])
def test_functions(release, count):
    stored, current = unpickled("functions", release), stored_objects.public_functions()
    assert stored == {name: current[name] for name in stored}
    assert sum(map(inspect.isfunction, stored.values())) == count


def test_layers_with_run_time_sizes(on_cpu):
    exported = stored_export("ragged_v2")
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
    exported = stored_export("mobile_v2")
    assert all(
        name in exported.mlir_module() for name in ("chain_v1", "blocked_kernel", "winograd")
    )
    x = np.sin(counting(2, 3, 32, 32), dtype=np.float32)
    assert_close(exported.call(x), stored_programs.mobile(x), 1e-4)


def test_an_optimized_training_step(on_cpu):
    exported = stored_export("training_2825772")
    assert "conv_kernel_grad_v2" in exported.vjp().mlir_module()
    arguments = np.float32(1), [integers(5, 5, 3, 3) / 4, integers(5)], integers(3, 5, 6, 6)
    found, expected = map(with_gradients, (exported.call, stored_programs.training_loss))
    assert_close(found(*arguments), expected(*arguments), 1e-4)


def test_integers_bf16_and_attention(on_cpu):
    exported = stored_export("mixed_v3")
    assert all(part in exported.mlir_module() for part in ("stages_v3", "joined", "xi8>"))
    assert "stablehlo.exponential" not in exported.mlir_module()
    x = np.sin(counting(2, 16, 16, 3), dtype=np.float32)
    assert_close(exported.call(x), stored_programs.mixed(x), 1e-4)


def test_an_unchanged_model_on_run_time_sizes(on_cpu):
    exported, lengths = stored_export("sized_v1"), np.int32([9, 4, 7])
    assert "sized_v1" in exported.mlir_module()

    def on_crops(x):
        crops = (x[i : i + 1, :, :n] for i, n in enumerate(lengths))
        return jax.numpy.concatenate(list(map(stored_programs.unchanged_model, crops)))

    found, expected = map(with_gradients, (lambda x: exported.call(x, lengths), on_crops))
    arguments = integers(3, 20), integers(3, 3, 9)
    assert_close(found(*arguments), expected(*arguments), 1e-4)


def test_an_explanation_with_layers():
    explanation, text = unpickled("layers_explanation", "2825772")
    for found, stored in zip(json.loads(explanation.to_json()), json.loads(text), strict=True):
        assert {key: found[key] for key in stored} == stored
    for part in "conv", "job.py:1", "a result is dense", "grad(optimize(f))":
        assert part in str(explanation)


@each_release
def test_explanation(release):
    expected = jb.explain(jb.to_dense, stored_objects.arrays()["blocked"])
    assert str(unpickled("explanation", release)) == str(expected)
    assert '"bytes_moved": 240' in unpickled("explanation", release).to_json()


@pytest.mark.parametrize("library", [0, 1], ids=["nnx", "linen"])
def test_layout_layers(library):
    y = x = counting(2, 3, 2, 6)
    for layer in unpickled("layout_layers")[library]:
        y = layer.apply({}, y) if library else layer(y)
    oracle.assert_same_bits(y, oracle.shuffle(x, 2, 3).reshape(2, -1))


@each_release
def test_model(release):
    assert_is_the_stored_model(unpickled("model", release))


def test_layers_with_newer_options():
    x, stock = integers(2, 4, 4, 3), stored_objects.filled(stored_objects.decoder(nnx))
    assert_close(unpickled("decoder", "2825772")(x), stock(x))


def test_flax_state():
    state, model = unpickled("state"), stored_objects.model()
    nnx.update(model, state["model"])
    assert_is_the_stored_model(model)
    assert_are_the_stored_arrays(state["packed"].get_value())


def test_flax_serialization():
    target = jax.eval_shape(stored_objects.arrays)
    content = (FIXTURES / "arrays_v1.msgpack").read_bytes()
    assert_are_the_stored_arrays(serialization.from_bytes(target, content))


@each_release
def test_orbax_checkpoint(release):
    model = stored_objects.model()
    target = {"model": nnx.state(model), **stored_objects.arrays()}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(
            FIXTURES / f"checkpoint_{release}", jax.tree.map(jax.numpy.zeros_like, target)
        )
    nnx.update(model, restored["model"])
    assert_is_the_stored_model(model)
    assert_are_the_stored_arrays(restored)
