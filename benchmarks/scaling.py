"""Speed-ups on many threads: measured where the machine has the cores, and otherwise modelled.

For the model, work is cut for that many threads, and one thread runs and times each task. The
schedule is then replayed. It does not see memory's bandwidth, nor lines that move between cores.
"""

import argparse
import contextlib
import heapq
import re
import statistics
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jax_blocked as jb
from benchmarks import tuning
from benchmarks.models.networks import NETWORKS
from benchmarks.models.rivals import BF16, CONSTANT, INT8, Case, prepare
from benchmarks.timing import steady_turn
from jax_blocked import _native

Loop = Sequence[Sequence[float]]  # The seconds of each task, for each thread's share.
Call = Callable[[], Any]
_PHOTOS = np.ones((8, 116, 48, 48), np.float32)  # 8.6 MB.
MOVES: dict[str, Callable[[jax.Array], Any]] = {
    "reorder": lambda x: jb.to_blocked(x, "nChw16c"),
    "reorder of one example": lambda x: jb.to_blocked(x.reshape(1, 116, 96, -1), "nChw16c"),
    "shuffle": lambda x: jb.shuffle(x.reshape(-1, 116), 4, axis=1),
    "conversion": lambda x: jb.to_blocked(x, "nChw16c", dtype="bfloat16"),
}


@contextlib.contextmanager
def tuned(**values: int) -> Iterator[None]:
    before = _native.tuning()
    tuning.adopt(values)
    yield
    tuning.adopt({name: before[name] for name in values})


def median_seconds(calls: Sequence[tuple[Call, dict[str, int]]], turns: int) -> list[float]:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for seconds, (call, values) in zip(times, calls):
            with tuned(**values):
                seconds += steady_turn(call)[1]
    return list(map(statistics.median, times))


def hand_over_seconds() -> float:
    """What sharing a loop with one more thread adds, where the tasks take no time."""
    count, x = 200, jax.device_put(np.ones((2, 16, 16), np.float32))

    @jax.jit
    def moves(x: jax.Array) -> jax.Array:
        for _ in range(count):
            x = jb.to_blocked(x, "acb").data
        return x

    shared = {"threaded_bytes": 0, "task_bytes": 1, "box_bytes": 1024}
    calls = [(lambda: moves(x).block_until_ready(), shared | {"most_threads": n}) for n in (1, 2)]
    alone, together = median_seconds(calls, 5)
    return max(together - alone, 0) / count


def replayed(loop: Loop, hand_over: float) -> float:
    """Each thread takes its own share's tasks, and then those of the following shares."""
    left = [list(reversed(share)) for share in loop]
    clocks, end = [(hand_over * (thread > 0), thread) for thread in range(len(left))], 0.0
    while clocks:
        now, thread = heapq.heappop(clocks)
        if share := next(filter(None, left[thread:] + left[:thread]), None):
            end = max(end, now := now + share.pop())
            heapq.heappush(clocks, (now, thread))
    return end + hand_over


def recorded(call: Call, threads: int, turns: int) -> tuple[float, list[Loop]]:
    """The seconds outside all parallel loops, and those loops. Each is the least of the turns."""
    with tuned(modelled_threads=threads):
        call()
        count = len(_native.take_records())
        # Freeing records between calls would slow the next one's allocations.
        seconds = timeit.repeat(call, number=1, repeat=turns)
        records = _native.take_records()
    runs = [records[turn * count : (turn + 1) * count] for turn in range(turns)]
    outside = [own - sum(sum(map(sum, loop)) for loop in run) for own, run in zip(seconds, runs)]
    # XLA may run calls that do not depend on one another in any order.
    alike = [run for run in runs if _shape(run) == _shape(runs[-1])]
    loops = [[np.min(share, 0) for share in zip(*loop)] for loop in zip(*alike)]
    return min(outside), loops


def _shape(run: Sequence[Loop]) -> Any:
    return [list(map(len, loop)) for loop in run]


def modelled(
    call: Call, counts: Sequence[int], hand_over: float, turns: int
) -> list[tuple[float, float]]:
    """For each count, the speed-up over one thread, and all threads' work over that one's."""
    alone, found = recorded(call, 1, turns)[0], []
    for count in counts:
        outside, loops = recorded(call, count, turns)
        span = sum(replayed(loop, hand_over) for loop in loops)
        work = sum(sum(map(sum, loop)) for loop in loops)
        found.append((alone / (outside + span), (outside + work) / alone))
    return found


def measured(call: Call, name: str, counts: Sequence[int], turns: int) -> list[tuple[float, float]]:
    """For each count, the speed-up over one thread, and the time over ONNX Runtime's."""
    calls = [(call, {"most_threads": count}) for count in (1, *counts)]
    if name in NETWORKS:
        calls += [(prepare(Case(name, 1, False), "onnxruntime", n).call, {}) for n in counts]
    alone, *seconds = median_seconds(calls, turns)
    others = seconds[len(counts) :] or [np.nan] * len(counts)
    return [(alone / own, own / other) for own, other in zip(seconds, others)]


def call_of(name: str, rival: str) -> Call:
    if name in NETWORKS:
        return prepare(Case(name, 1, False), rival).call
    move, x = jax.jit(MOVES[name]), jax.device_put(_PHOTOS)
    return lambda: move(x).block_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a pattern, as in 'mobile|reorder'")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--rival", default=CONSTANT, choices=[CONSTANT, BF16, INT8])
    parser.add_argument("--turns", type=int, default=5)
    tuning.add_option(parser)
    options = parser.parse_args()
    if min(options.turns, *options.threads) < 1:
        parser.error("--turns and --threads must be positive")
    real = [count for count in options.threads if count <= _native.cpus()]
    hand_over = hand_over_seconds()
    print(f"jax {jax.__version__}, {jb.isa()}, batch 1; a hand-over takes {hand_over * 1e6:.1f} µs")
    print(
        "Speed-ups over one thread. In brackets, a measured one has its time over ONNX Runtime's,"
    )
    print("and a modelled one the work of all threads over that of one.")
    titles = [f"measured {n}" for n in real] + [f"model {n}" for n in options.threads]
    print(" " * 24, *(f"{title:>13}" for title in titles))
    networks = [name for name, network in NETWORKS.items() if network.kind == "convolutional"]
    rows = []
    for name in filter(re.compile(options.filter, re.IGNORECASE).search, [*networks, *MOVES]):
        call = call_of(name, options.rival)
        row = measured(call, name, real, options.turns) if real else []
        row += modelled(call, options.threads, hand_over, 2 * options.turns)
        print(f"{name:24}", *(f"{a:6.1f} ({b:4.2f})" for a, b in row), flush=True)
        rows += [row] * (name in NETWORKS)
    if rows:
        means = np.exp(np.log(rows).mean(0))
        print(f"{'networks, geometric mean':24}", *(f"{a:6.1f} ({b:4.2f})" for a, b in means))


if __name__ == "__main__":
    main()
