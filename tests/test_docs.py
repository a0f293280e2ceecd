"""Runs the code of the README, the docs and the examples."""

import re
import types

import numpy as np
import pytest
from support import ROOT, run_python

import jax_blocked as jb
from examples import demo, photos, quantize

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, on_cpu):
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": page.stem}
    for block in code_of(page):
        exec(compile(block, str(page), "exec"), namespace)
    assert namespace["jb"] is jb


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_reference_covers_the_api():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [*jb.__all__, *jb.primitives.__all__]
    assert [name for name in names if not re.search(rf"`(jb\.)?{name}\b", reference)] == []


@pytest.mark.slow
@pytest.mark.any_jax
def test_demo(capsys):
    demo.main()
    assert "Checked against NumPy" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.any_jax
def test_photos_example(capsys):
    photos.main()
    assert "half a step" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.any_jax
def test_ragged_example_compiles_once():
    output = run_python(ROOT / "examples" / "ragged.py", "--batches", 3, "--width", 32)
    assert re.search(r"jax_blocked +1 ", output) and re.search(r"recompiling +3 ", output)


@pytest.mark.slow
@pytest.mark.any_jax
@pytest.mark.filterwarnings("ignore::DeprecationWarning:(qwix|flax)")
def test_quantizing_example(capsys, kernels, on_cpu):
    quantize.compare(quantize.ResNet((16, 16, 32)), quantize.crops(16, 32))
    assert re.search(r"int8, optimize .* 8 of 8\n", capsys.readouterr().out)
    assert "conv" in kernels


def test_guide_shows_what_explain_prints(capsys):
    guide, namespace = ROOT / "docs" / "guide.md", {"jb": jb}
    namespace["xb"] = jb.to_blocked(np.ones((2, 20, 4, 4), np.float32), "nChw16c")
    [block] = (block for block in code_of(guide) if "jb.explain(" in block)
    exec(compile(block, "job.py", "exec"), namespace)
    assert f"```text\n{capsys.readouterr().out}```" in guide.read_text()


@pytest.mark.slow
def test_the_keras_recipe_runs_our_kernels_and_changes_no_result(kernels, on_cpu):
    [recipe] = (block for block in code_of(ROOT / "docs" / "networks.md") if "keras" in block)
    training, prediction = recipe.split("\nlogits = ")

    def run(optimize):
        namespace, targets = {"jb": types.SimpleNamespace(optimize=optimize)}, []
        for code in training, "logits = " + prediction:
            exec(code, namespace)
            targets.append(" ".join(kernels))
            kernels.clear()
        return targets, [namespace["logits"], *namespace["model"].get_weights()]

    (none, expected), ((fit, predict), actual) = run(lambda f: f), run(jb.optimize)
    assert none == ["", ""] and "kernel_grad" in fit and re.search("conv|chain", predict)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6)
