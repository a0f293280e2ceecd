"""Times data movement beside oneDNN, jnp, PyTorch and a plain copy.

By default, each kind of move runs once for each dtype, with the shapes in a fixed rotation.
"""

import argparse
import json
import os
import platform
import re
import time
from importlib import metadata
from pathlib import Path

import jax

import jax_blocked as jb
from benchmarks import onednn, tuning

from . import report
from .plot import plot
from .rows import PEERS, Options
from .sections import SECTIONS


def _machine(peers: list[str]) -> dict[str, object]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": models[0] if models else platform.machine(),
        "threads": len(os.sched_getaffinity(0)),
        "isa": jb.isa(),
        "jax": metadata.version("jax"),
        "onednn": onednn.version() if "onednn" in peers else None,
        "torch": metadata.version("torch") if "torch" in peers else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.movement", description=__doc__)
    parser.add_argument(
        "filter", nargs="?", default="", help='a regex over all cases, as "shuffle 16c.*int8"'
    )
    parser.add_argument("--full", action="store_true", help="every case, and the section avx2")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="the results' folder")
    tuning.add_option(parser)
    args = parser.parse_args()

    try:
        machine = {**_machine(args.peers), "tune": args.tune, "full": args.full}
    except (OSError, metadata.PackageNotFoundError) as error:
        parser.error(f"{error}. Install that peer, or name the others with --peers.")
    # Only here and not in the environment, which the section on the default device inherits.
    jax.config.update("jax_platforms", "cpu")
    options, results, durations = Options(args.filter, args.peers, args.full), {}, {}
    for name in args.sections or [name for name in SECTIONS if args.full or name != "avx2"]:
        start = time.perf_counter()
        if rows := SECTIONS[name](options):
            results[name], durations[name] = rows, round(time.perf_counter() - start)
    if not results:
        parser.error(f"no case matches {args.filter!r}")

    args.out.mkdir(parents=True, exist_ok=True)
    text = report.markdown(results)
    (args.out / "movement.json").write_text(json.dumps({"machine": machine, **results}, indent=1))
    (args.out / "movement.md").write_text(text)
    if "main" in results:
        plot(results["main"], args.out / "movement.png")
    print(f"{text}\n{machine}\nSeconds for each section: {durations}")
    print(f"The table, JSON and plot are in {args.out}.")


if __name__ == "__main__":
    main()
