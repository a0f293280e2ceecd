"""The benchmark's sections. Each gives a list of rows for the report."""

import contextlib
import dataclasses
import os
from collections.abc import Callable

import jax

import jax_blocked as jb
from benchmarks.timing import recycle_freed_memory, reusing_output

from . import cases
from .cache import cache
from .cases import Case
from .fresh import large, small
from .limit import copy_rival, device_copy_rival
from .packing import packing
from .processes import in_new_process
from .rivals import Problem, on_stored
from .rows import Options, Row, measure, progress

# An accelerator copies the CPU's sizes in less time than a dispatch takes.
_ACCELERATOR_BATCHES = 16


def _beside_a_copy(
    table: Callable[[bool], list[Case]], options: Options, limit: float
) -> list[Row]:
    recycle_freed_memory()
    rows = []
    for case in progress(options.select(table), table.__name__):
        problem = Problem(case)
        others = {**problem.peers(options.peers), "copy": copy_rival(problem.moved_bytes)}
        if case.converts:
            others["plain"] = problem.plain()
        facts = {"kind": case.kind, "bytes": problem.moved_bytes}
        if table is cases.main:
            facts["group"] = case.dtype
        rows.append(measure(case.name, problem.ours(), others, limit, **facts))
    return rows


def _only_jnp(options: Options) -> Options:
    return dataclasses.replace(options, peers=[name for name in options.peers if name == "jnp"])


def main(options: Options) -> list[Row]:
    return _beside_a_copy(cases.main, options, limit=2)


def convert(options: Options) -> list[Row]:
    return _beside_a_copy(cases.convert, options, limit=1.5)


def others(options: Options) -> list[Row]:
    return _beside_a_copy(cases.others, _only_jnp(options), limit=1.5)


def _capped_rows(options: Options) -> list[Row]:
    return main(options) + [{**row, "group": "convert"} for row in convert(options)]


def avx2(options: Options) -> list[Row]:
    """`main` and `convert` with the peers capped too. They read their caps once, as they load."""
    if jb.isa() != "avx512":
        return []
    caps = {"JAX_BLOCKED_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2"
    return in_new_process(_capped_rows, options, XLA_FLAGS=flags.strip(), **caps)


def threads(options: Options) -> list[Row]:
    """XLA sizes its pool once, by the cores that the process may use."""
    if not options.select(cases.samples):
        return []
    most, alone = len(os.sched_getaffinity(0)), dataclasses.replace(options, peers=[])
    return [
        {**row, "name": f"{row['name']}, threads={count}", "group": f"threads={count}"}
        for count in sorted({most, *(2**power for power in range(most.bit_length()))})
        for row in in_new_process(_beside_a_copy, cases.samples, alone, 2, cores=count)
    ]


def _device_rows(options: Options) -> list[Row]:
    recycle_freed_memory()
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    rows = []
    for case in progress(options.select(cases.samples), "accelerator"):
        batch = case.shape[0] * (1 if on_cpu else _ACCELERATOR_BATCHES)
        problem = Problem(dataclasses.replace(case, shape=(batch, *case.shape[1:])))
        with jb.portable() if on_cpu else contextlib.nullcontext():
            ours = reusing_output("StableHLO", on_stored(problem.case), problem.stored)
            rivals = {"stablehlo": ours.checked(problem.expected)}
            peers = {**problem.peers(options.peers), "copy": device_copy_rival(problem.moved_bytes)}
            facts = {"group": device.device_kind, "bytes": problem.moved_bytes}
            rows.append(measure(problem.case.name, rivals, peers, **facts))
    return rows


def accelerator(options: Options) -> list[Row]:
    """The only section on JAX's default device."""
    if not options.select(cases.samples):
        return []
    return in_new_process(_device_rows, _only_jnp(options), on_cpu=False)


SECTIONS: dict[str, Callable[[Options], list[Row]]] = {
    section.__name__: section
    for section in (main, cache, convert, others, threads, accelerator, small, packing, large, avx2)
}
