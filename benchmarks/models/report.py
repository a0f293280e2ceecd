"""Tables and a chart of the networks' times."""

import collections
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .rivals import CONSTANT, OURS, RELEASED

Row = dict[str, Any]


def _ratio(row: Row, rival: str, base: str = OURS) -> float:
    return row["rivals"][rival]["seconds"] / row["rivals"][base]["seconds"]


def table(row: Row) -> str:
    titles = f"{'ms':>9}{'/ ours':>8}{'error':>9}{'peak MB':>9}{'compile s':>11}{'buffers MB':>12}"
    lines = [f"\n{row['name']}", " " * 27 + titles]
    for name, rival in row["rivals"].items():
        line = f"{name:27}{rival['seconds'] * 1e3:9.2f}{_ratio(row, name):8.2f}"
        line += f"{rival['error']:9.0e}{rival['resident_bytes'] / 1e6:9.0f}"
        if rival["buffer_bytes"] is not None:
            line += f"{rival['compile_seconds']:11.1f}{rival['buffer_bytes'] / 1e6:12.0f}"
        lines.append(line)
    return "\n".join(lines)


def means(rows: Sequence[Row]) -> str:
    ratios = collections.defaultdict(list)
    for row in rows:
        for name in row["rivals"].keys() - {OURS} if row["kind"] != "other" else ():
            base = name.removeprefix(RELEASED) if name.startswith(RELEASED) else OURS
            mode = row["kind"] + (" training" if row["training"] else " inference")
            ratios[mode, name].append(_ratio(row, name, base))
    lines = [f"\n{'time over ours':52}{'geometric mean':>15}{'least':>8}"]
    lines += (
        f"{mode:25}{name:27}{statistics.geometric_mean(values):15.2f}{min(values):8.2f}"
        for (mode, name), values in sorted(ratios.items())
    )
    return "\n".join(lines)


def plot(rows: Sequence[Row], path: Path) -> None:
    """Inference, as speed-ups over stock JAX."""
    series = {
        "stock": ("stock JAX", "C7"),
        "onnxruntime": ("ONNX Runtime", "C1"),
        CONSTANT: ("jb.optimize", "C0"),
        OURS: ("the same, with weights as arguments", "lightsteelblue"),
    }
    rows = [
        row
        for row in rows
        if series.keys() <= row["rivals"].keys() and row["kind"] == "convolutional"
    ]
    batches = sorted({row["batch"] for row in rows})
    if not batches:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.8), layout="constrained")
    for batch, panel in zip(
        batches, figure.subplots(1, len(batches), sharex=True, squeeze=False)[0]
    ):
        shown = [row for row in rows if row["batch"] == batch]
        for index, (name, (label, color)) in enumerate(series.items()):
            speeds = [_ratio(row, "stock", name) for row in shown]
            panel.barh(
                np.arange(len(shown)) + 0.21 * (index - 1.5), speeds, 0.21, label=label, color=color
            )
        panel.set_yticks(range(len(shown)), [row["network"] for row in shown])
        panel.invert_yaxis()
        panel.set(title=f"batch {batch}", xlabel="speed over stock JAX's")
        panel.grid(axis="x", alpha=0.2)
    figure.legend(*panel.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)
