import collections
import contextlib
import gc
import itertools
import os
import re
import sys
from pathlib import Path

import hypothesis
import jax
import pytest

import jax_blocked as jb
from jax_blocked._rewrite.rules import costs

# For benchmarks/ and examples/. It comes last, so that an installed wheel is what gets tested.
sys.path.append(str(Path(__file__).parent.parent))
pytest.register_assert_rewrite(
    "oracle", "support", "bounded_support", "nn_support", "rewrite_support", "sizes_support"
)
# LLVM's optimizer would take half the tests' time. Those that it could change use `optimized_jit`.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# On a GPU, the workers share its memory, and f32 has to mean f32.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", NVIDIA_TF32_OVERRIDE="0")
os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=1000
)
hypothesis.settings.load_profile("seeded")

from support import AVAILABLE_ISAS, ISAS, call_name, capped_to  # noqa: E402


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    ran = [value for r in reports for name, value in r.user_properties if name == "isa"]
    counts = (f"{ran.count(isa)} on {isa}" for isa in AVAILABLE_ISAS)
    lacking = ", ".join(ISAS[len(AVAILABLE_ISAS) :]) or "none"
    terminalreporter.write_line(
        f"JAX {jax.__version__}. Kernel tests: {', '.join(counts)}. Not available here: {lacking}."
    )


def pytest_collection_finish():
    gc.freeze()  # Collections would otherwise keep walking all that Flax and Orbax imported.


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="take every nth of each test's cases")


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", AVAILABLE_ISAS, indirect=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    counts = collections.defaultdict(itertools.count)
    every = config.getoption("every")
    items[:] = [item for item in items if next(counts[item.path, item.originalname]) % every == 0]


@pytest.fixture
def isa(request, record_property):
    """Runs the test on each instruction set that the CPU has."""
    record_property("isa", request.param)
    with capped_to(request.param):
        yield request.param


@pytest.fixture(params=["native", "portable"])
def lowering(request):
    with jb.portable() if request.param == "portable" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def on_cpu():
    """For what only the custom calls do, on machines whose default device is not the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def small_products(monkeypatch):
    """`optimize` takes dense layers that would be too small to gain."""
    monkeypatch.setattr(costs, "_LEAST_WEIGHTS", 1)
    monkeypatch.setattr(costs, "_LEAST_PRODUCTS", 1)


@pytest.fixture
def kernels(monkeypatch):
    """The names of the custom calls that get lowered."""
    found, lowering = [], jax.ffi.ffi_lowering

    def noting(target, **options):
        def rule(*operands, **attributes):
            if name := re.fullmatch(r"jax_blocked_(\w+)_v\d", target):
                found.append(call_name(name[1], attributes.get("stages")))
            return lowering(target, **options)(*operands, **attributes)

        return rule

    monkeypatch.setattr(jax.ffi, "ffi_lowering", noting)
    return found
