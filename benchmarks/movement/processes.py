"""Runs part of the benchmark in a new process, for settings that libraries read only once."""

import concurrent.futures
import multiprocessing
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax

from benchmarks import library, tuning
from jax_blocked import _native


def _start(thresholds: dict[str, int], on_cpu: bool) -> None:
    tuning.adopt(thresholds)
    if on_cpu:
        jax.config.update("jax_platforms", "cpu")


def in_new_process(
    function: Callable[..., Any],
    *args: Any,
    cores: int | None = None,
    on_cpu: bool = True,
    **environment: str,
) -> Any:
    if on_cpu:
        library.load()
    allowed = sorted(os.sched_getaffinity(0))
    context, settings = multiprocessing.get_context("spawn"), (_native.tuning(), on_cpu)
    os.sched_setaffinity(0, allowed[:cores])  # The process inherits it.
    try:
        with (
            mock.patch.dict(os.environ, environment),
            concurrent.futures.ProcessPoolExecutor(1, context, _start, settings) as pool,
        ):
            return pool.submit(function, *args).result()
    finally:
        os.sched_setaffinity(0, allowed)
