"""Times whole networks under `optimize` against stock JAX, ONNX Runtime, OpenVINO and PyTorch."""

import argparse
import ctypes
import json
import re
import statistics
import time
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import jax_blocked as jb
from benchmarks import tuning

from .foreign import FOREIGN, PUBLISHED
from .networks import NETWORKS
from .release import released
from .report import Row, means, plot, table
from .rivals import (
    BF16,
    CONSTANT,
    INT8,
    INT8_PEERS,
    NAMES,
    OPENVINO_DEFAULT,
    OURS,
    RELEASED,
    THREADS,
    Case,
    Rival,
    prepare,
)

# A rival that is this many times behind, and this slow, gets no turns.
HOPELESS_RATIO, HOPELESS_SECONDS = 3, 1.0
# A case ends once our calls have taken this for each turn asked for. All rivals then stop, so that
# they have met the same load.
BUDGET_PER_TURN = 0.5


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def compare(case: Case, rivals: dict[str, Rival]) -> None:
    """Checks two calls' results. In training, the second loss depends on the gradients."""
    outputs = {}
    for name, rival in rivals.items():
        ctypes.CDLL(None).malloc_trim(0)  # Or it would reuse what an earlier rival has freed.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_bytes("VmRSS")
        first, start = rival.call(), time.perf_counter()
        outputs[name] = np.array([first, rival.call()])
        rival.second_call_seconds = time.perf_counter() - start
        rival.resident_bytes = resident_bytes("VmHWM") - before
    for name, rival in rivals.items():
        rival.error = float(
            np.abs(outputs[name] - outputs[OURS]).max() / np.abs(outputs[OURS]).max()
        )
        tolerance = 0.05 if name in (BF16, OPENVINO_DEFAULT) else 1e-3 if case.training else 1e-4
        if not rival.error <= (0.3 if name in (INT8, *INT8_PEERS) else tolerance):
            raise SystemExit(f"{case}: {name} differs from {OURS} by {rival.error}")
    top_fives = {np.argsort(y)[..., -5:].tobytes() for y in outputs.values()}
    if case.network == PUBLISHED and len(top_fives) > 1:
        raise SystemExit(f"{case}: the top five classes differ")


def take_turn(rival: Rival) -> None:
    result, seconds = rival.turn()
    if not np.isfinite(result).all():
        raise SystemExit("training has diverged, and NaN takes other paths than numbers do")
    rival.seconds += seconds


def measure(case: Case, names: list[str], turns: int, release: str | None) -> Row:
    rivals = {name: prepare(case, name) for name in names if case.has(name)}
    for name in OURS, CONSTANT:
        if release and name in rivals and case.kind == "convolutional":
            rivals[RELEASED + name] = released(release, case, name)
    compare(case, rivals)
    bar = max(HOPELESS_RATIO * rivals[OURS].second_call_seconds, HOPELESS_SECONDS)
    for _ in range(turns):
        for rival in rivals.values():
            if rival.second_call_seconds < bar:
                take_turn(rival)
        if sum(rivals[OURS].seconds) > turns * BUDGET_PER_TURN:
            break
    figures = {
        name: {
            **vars(rival),
            "call": None,
            "remote_turn": None,
            "seconds": statistics.median(rival.seconds or [rival.second_call_seconds]),
        }
        for name, rival in rivals.items()
    }
    return {**vars(case), "name": str(case), "kind": case.kind, "rivals": figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a pattern, as in 'mobile.*training'")
    parser.add_argument(
        "--batch", type=int, nargs="+", help="default: mostly 8, and 1 for inference"
    )
    parser.add_argument("--peers", nargs="*", default=NAMES[1:], choices=NAMES[1:])
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument(
        "--output", type=Path, default=Path("build/bench"), help="for the JSON and the chart"
    )
    parser.add_argument("--release", metavar="PYTHON", help="also times the build that this has")
    tuning.add_option(parser)
    options = parser.parse_args()
    if min([options.turns, *(options.batch or [])]) < 1:
        parser.error("--turns and --batch must be positive")
    cases = []
    for name in *NETWORKS, *FOREIGN:
        network = NETWORKS.get(name)
        batches = network.batches if network else (1, 8)
        cases += (Case(name, batch, False) for batch in options.batch or batches)
        cases += (Case(name, n, True) for n in options.batch or [8] if network and network.trains)
    chosen = [case for case in cases if re.search(options.filter, str(case), re.IGNORECASE)]
    if not chosen:
        parser.error(f"the filter matches none of: {', '.join(map(str, cases))}")

    print(f"jax {jax.__version__}, {jb.isa()}, {THREADS} threads; medians", *options.tune)
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    with tqdm(chosen, unit="case", disable=None) as progress:
        for case in progress:
            progress.set_description(str(case))
            rows.append(measure(case, [OURS, *options.peers], options.turns, options.release))
            progress.write(table(rows[-1]))
            (options.output / "models.json").write_text(json.dumps(rows, indent=1))
    print(means(rows))
    plot(rows, options.output / "models.png")


if __name__ == "__main__":
    main()
