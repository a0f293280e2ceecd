"""The limit of any data movement: a threaded copy. It is built here, not in the package."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np

import jax_blocked as jb

from .timing import Rival, fastest, reusing_output

_METHODS = ("memcpy", "vector loop", "streaming")
_FLAGS = {"baseline": [], "avx2": ["-mavx2"], "avx512": ["-mavx512f", "-mavx512bw"]}


@functools.cache
def _register() -> None:
    here = Path(__file__).parent
    cpp = here.parents[1] / "cpp"
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/copy.so"
        command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O2", "-shared", "-fPIC", "-w"]
        command += [*_FLAGS[jb.isa()], "-DJB_ISA=limit", f"-I{cpp}", f"-I{jax.ffi.include_dir()}"]
        sources = [here / "copy.cc", cpp / "base" / "parallel.cc"]
        subprocess.run([*command, *sources, "-o", path], check=True)
        handler = ctypes.CDLL(path).BenchmarkCopy
    jax.ffi.register_ffi_target("benchmark_copy", jax.ffi.pycapsule(handler))


def copy_rival(size: int) -> Rival:
    """The fastest way to copy `size` bytes into a reused buffer."""
    _register()
    data = np.resize(np.arange(251, dtype=np.uint8), size)
    source = jax.device_put(data, may_alias=False)
    call = jax.ffi.ffi_call("benchmark_copy", jax.ShapeDtypeStruct(data.shape, data.dtype))
    rivals = [
        reusing_output(name, lambda x, i=i: [call(x, method=np.int64(i))], [source])
        for i, name in enumerate(_METHODS)
    ]
    return fastest([rival.checked([data]) for rival in rivals], rounds=3)
