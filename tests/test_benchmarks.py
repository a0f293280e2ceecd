"""CI times nothing, so the benchmarks could break unseen."""

import importlib.util
import json

import pytest
from support import ROOT, linux_only, run_python

from benchmarks.movement.limit import copy_rival

pytestmark = linux_only


@pytest.fixture
def scaling():
    # Importing it needs Linux, and nnx. The workflow looks for that word, to leave this file out.
    return importlib.import_module("benchmarks.scaling")


@pytest.mark.slow
def test_the_copy_builds_and_copies(on_cpu):
    # Each method's result is checked before one is chosen.
    assert copy_rival(1 << 20).form in ("memcpy", "vector loop", "streaming")


def check_models(folder, peers, expected):
    """The benchmark itself fails if a rival's results differ from ours."""
    options = "^tiny", "--batch", 2, "--turns", 1, "--output", folder, "--peers", *peers
    output = run_python(ROOT / "tests" / "programs" / "tiny_benchmark.py", *options)
    rows = json.loads((folder / "models.json").read_text())
    assert [list(row["rivals"]) for row in rows] == [["optimize", *names] for names in expected]
    assert all(rival["seconds"] > 0 for row in rows for rival in row["rivals"].values())
    assert "Tiny training batch 2" in output and "geometric mean" in output


@pytest.mark.any_jax
def test_the_model_benchmark_runs(tmp_path):
    peers = "constant-weights", "our-layers", "stock"
    check_models(tmp_path, peers, [["constant-weights", "stock"], ["our-layers", "stock"]])


def test_the_model_benchmark_translates_a_network_for_its_peers(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("PyTorch is not installed; CI has it beside the oldest JAX")
    peers = ["onnxruntime", "torch", "torch-channels-last"]
    check_models(tmp_path, peers, [peers, peers[1:]])


def test_the_model_of_many_threads_replays_the_schedule(scaling):
    # The second thread starts late, ends its own share, and takes the first one's last task.
    assert scaling.replayed([[4, 3], [1]], 0.5) == 0.5 + 1 + 3 + 0.5
    assert scaling.replayed([[2], [2], [2]], 0) == 2


def test_each_thread_records_its_share_of_a_large_move(scaling, on_cpu):
    _, [loop] = scaling.recorded(scaling.call_of("reorder", ""), 16, 2)
    tasks = [len(share) for share in loop]  # Their number depends on the caches' sizes.
    assert len(tasks) == 16 and 0 < min(tasks) >= max(tasks) - 1
