"""The benchmark's sections. Each gives a list of rows for the report."""

import concurrent.futures
import functools
import multiprocessing
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

import jax_blocked as jb
from benchmarks import tuning
from jax_blocked import _native

from .cases import Case, main_cases, small_cases
from .forms import forms
from .limit import copy_rival
from .rivals import Problem, adopt, apply
from .timing import Rival, fastest, race, recycle_freed_memory, reusing_output

Row = dict[str, Any]


def _row(name: str, rivals: dict[str, Rival], rounds: int = 5, **facts: Any) -> Row:
    used = {key: rival.form for key, rival in rivals.items() if key in ("jnp", "copy")}
    return {"name": name, **facts, "seconds": race(rivals, rounds), "forms": used}


def _in_new_process(function: Callable[..., Any], *args: Any, **environment: str) -> Any:
    context = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, environment),
        concurrent.futures.ProcessPoolExecutor(
            1, context, tuning.adopt, (_native.tuning(),)
        ) as pool,
    ):
        return pool.submit(function, *args).result()


def main(pattern: str, peers: Sequence[str], with_copy: bool = True) -> list[Row]:
    recycle_freed_memory()
    copy_of = functools.lru_cache(maxsize=4)(copy_rival)
    rows = []
    for case in tqdm(main_cases(pattern), desc=jb.isa(), unit="case"):
        problem = Problem(case)
        rivals = {"ours": problem.ours()}
        rivals |= {name: rival for name in peers if (rival := problem.peer(name))}
        if with_copy:
            rivals["copy"] = copy_of(problem.moved_bytes)
        facts = {"operation": case.operation, "kind": case.kind, "dtype": case.dtype}
        rows.append(_row(case.name, rivals, bytes=case.logical_bytes, **facts))
    return rows


def avx2(pattern: str, peers: Sequence[str]) -> list[Row]:
    """Both libraries read their cap once, when they load."""
    if jb.isa() == "baseline" or "onednn" not in peers:
        return []
    caps = {"JAX_BLOCKED_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    return _in_new_process(main, pattern, ["onednn"], False, **caps)


def _blocking(form: str, function: Callable[..., Any], inputs: Sequence[Any]) -> Rival:
    return Rival(form, lambda: jax.block_until_ready(function(*inputs)))


def small(pattern: str, _: Sequence[str]) -> list[Row]:
    """Calls as a program makes them, with results that XLA allocates."""
    rows = []
    for case in tqdm(small_cases(pattern), desc="small", unit="case"):
        problem = Problem(case)

        def eager(*xs: Any, case: Case = case) -> list[Any]:
            return [y.data for y in apply(case, *xs)]

        def stored(*xs: Any, case: Case = case) -> list[Any]:
            return eager(*adopt(case, xs), case=case)

        plain = [_blocking(n, jax.jit(f), problem.inputs) for n, f in forms(jnp, case).items()]
        rivals = {
            "ours": _blocking("jit", jax.jit(stored), problem.inputs),
            "eager": _blocking("eager", eager, adopt(case, problem.inputs)),
            "jnp": fastest([rival.checked(problem.expected) for rival in plain], rounds=3),
        }
        rivals = {name: rival.checked(problem.expected) for name, rival in rivals.items()}
        rows.append(_row(case.name, rivals, rounds=15))
    return rows


def packing(pattern: str, _: Sequence[str]) -> list[Row]:
    name, (batch, longest, width) = "pack 64x512x768 half full f32", (64, 512, 768)
    if not re.search(pattern, name):
        return []
    random = np.random.default_rng(0)
    data = random.random((batch, longest, width), np.float32)
    half = random.integers(0, longest + 1, batch // 2)
    lengths = np.concatenate([half, longest - half]).astype(np.int32)
    present = np.arange(longest) < lengths[:, None]
    expected = np.zeros((batch * longest, width), np.float32)
    expected[: lengths.sum()] = data[present]

    def ours(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        return [jb.reshape(jb.with_sizes(x, {1: sizes}), (-1, width)).data]

    def gather(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        mask = (jnp.arange(longest) < sizes[:, None]).reshape(-1)
        (index,) = jnp.nonzero(mask, size=mask.size, fill_value=mask.size)
        return [jnp.take(x.reshape(-1, width), index, axis=0, mode="fill", fill_value=0)]

    def scatter(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        steps = jnp.arange(longest)
        starts = (jnp.cumsum(sizes) - sizes)[:, None]
        index = jnp.where(steps < sizes[:, None], starts + steps, batch * longest)
        return [jnp.zeros(expected.shape, x.dtype).at[index].set(x, mode="drop")]

    def overwrite(x: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        starts = jnp.cumsum(sizes) - sizes

        def step(i: jax.Array, out: jax.Array) -> jax.Array:
            rows = jnp.where(jnp.arange(longest)[:, None] < sizes[i], x[i], 0)
            return jax.lax.dynamic_update_slice(out, rows, (starts[i], 0))

        return [jax.lax.fori_loop(0, batch, step, jnp.zeros(expected.shape, x.dtype))]

    inputs = [jax.device_put(x, may_alias=False) for x in (data, lengths)]
    mine, *plain = (
        reusing_output(form.__name__, form, inputs).checked([expected])
        for form in (ours, gather, scatter, overwrite)
    )
    rivals = {"ours": mine, "jnp": fastest(plain, rounds=2), "copy": copy_rival(expected.nbytes)}
    return [_row(name, rivals, rounds=9, bytes=expected.nbytes)]


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def _fresh_shuffle(name: str, batch: int, with_jnp: bool) -> Row:
    sample = Problem(Case("shuffle", (1, 116, 28, 28), "f32", "16c", "16c", 2))
    case = Case("shuffle", (batch, 116, 28, 28), "f32", "16c", "16c", 2)
    x = jnp.repeat(sample.inputs[0], batch, axis=0).block_until_ready()
    ours = jax.jit(lambda x: [apply(case, *adopt(case, [x]))[0].data]).lower(x).compile()

    def checked(rival: Rival) -> Rival:
        (result,) = rival.run()
        for example in np.asarray(result):
            Rival(rival.form, lambda example=example: [example]).checked(sample.expected)
        return rival

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_bytes()
    rivals = {"ours": checked(_blocking("jax_blocked", ours, [x]))}
    growth = _peak_bytes() - before
    if with_jnp:
        plain = [_blocking(n, jax.jit(f), [x]) for n, f in forms(jnp, case).items()]
        rivals["jnp"] = fastest([checked(rival) for rival in plain])
    return _row(name, rivals, bytes=x.nbytes, peak_growth=growth)


def large(pattern: str, _: Sequence[str]) -> list[Row]:
    """Shuffles into fresh results, each in a process of its own to see its peak memory."""
    runs = (("fresh shuffle 200 MB", 500, True), ("fresh shuffle 2 GB", 5000, False))
    runs = [run for run in runs if re.search(pattern, run[0])]
    return [_in_new_process(_fresh_shuffle, *run) for run in tqdm(runs, desc="large", unit="case")]


SECTIONS = {"main": main, "avx2": avx2, "small": small, "packing": packing, "large": large}
