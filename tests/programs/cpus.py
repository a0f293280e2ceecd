"""Prints how many CPUs the kernels count. With "pinned", a pinned thread is the first to ask."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from jax_blocked import _native


def count():
    if "pinned" in sys.argv:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return _native.cpus()


print("cpus:", ThreadPoolExecutor(1).submit(count).result())
