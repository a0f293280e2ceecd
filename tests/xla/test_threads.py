"""The ways to limit threads that the guide gives."""

import pytest
from support import ROOT, linux_only, run_python

pytestmark = linux_only


@pytest.mark.parametrize(
    ("arguments", "env", "size"), [([], {"PJRT_NPROC": "3"}, 3), (["pinned"], {}, 1)]
)
def test_the_kernels_have_only_xlas_pool(arguments, env, size, monkeypatch):
    for name in "NPROC", "PJRT_NPROC":
        monkeypatch.delenv(name, raising=False)
    output = run_python(ROOT / "tests" / "programs" / "threads.py", *arguments, **env)
    assert f"pool of {size}, 0 more" in output


@pytest.mark.slow
def test_a_pinned_caller_does_not_limit_the_process():
    program = ROOT / "tests" / "programs" / "cpus.py"
    assert run_python(program, "pinned").split("cpus:")[1] == run_python(program).split("cpus:")[1]
