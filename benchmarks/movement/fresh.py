"""The sections whose results XLA allocates, as it does in a program."""

import dataclasses
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_blocked as jb
from benchmarks.timing import Rival, blocking, fastest

from . import cases
from .cases import Case
from .forms import forms
from .limit import empty_call
from .operations import Shuffle
from .processes import in_new_process
from .rivals import Problem, adopt, applying, on_stored
from .rows import Options, Row, measure, progress


def small(options: Options) -> list[Row]:
    rows = []
    for case in progress(options.select(cases.small), "small"):
        problem = Problem(case)
        inputs = jax.device_put(problem.stored)
        ours, eager, *plain = (
            blocking(*rival).checked(problem.expected)
            for rival in (
                ("jit", jax.jit(on_stored(case)), inputs),
                ("eager", applying(case), adopt(case, inputs)),
                *((name, jax.jit(f), inputs) for name, f in forms(jnp, case).items()),
            )
        )
        empty = blocking("empty", jax.jit(functools.partial(empty_call, problem.expected)), inputs)
        others = {"eager": eager, "empty": empty, "jnp": fastest(plain, rounds=3)}
        rows.append(
            measure(case.name, {jb.isa(): ours}, others, rounds=15, bytes=problem.moved_bytes)
        )
    return rows


def _peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024


def _shuffle(name: str, batch: int, with_jnp: bool) -> Row:
    sample = Problem(Case(Shuffle(2), (1, 116, 28, 28), "f32", "16c", "16c"))
    case = dataclasses.replace(sample.case, shape=(batch, *sample.case.shape[1:]))
    x = jnp.repeat(sample.stored[0], batch, axis=0).block_until_ready()
    compiled = jax.jit(on_stored(case)).lower(x).compile()

    def checked(rival: Rival) -> Rival:
        (result,) = rival.run()
        for example in np.asarray(result):
            Rival(rival.form, lambda example=example: [example]).checked(sample.expected)
        return rival

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _peak_bytes()
    ours = {jb.isa(): checked(blocking("jax_blocked", compiled, [x]))}
    growth = _peak_bytes() - before
    others = {}
    if with_jnp:
        plain = [blocking(form, jax.jit(f), [x]) for form, f in forms(jnp, case).items()]
        others["jnp"] = fastest([checked(rival) for rival in plain])
    return measure(name, ours, others, bytes=x.nbytes, peak_growth=growth)


def large(options: Options) -> list[Row]:
    """Each shuffle has a process of its own, to see its peak memory."""
    runs = [("fresh shuffle 200 MB", 500, True)]
    if options.full or options.pattern:
        runs.append(("fresh shuffle 2 GB", 5000, False))
    return [in_new_process(_shuffle, *run) for run in runs if options.wants(run[0])]
