"""Draws the main section."""

from collections.abc import Sequence
from pathlib import Path

from .cases import MAIN_DTYPES
from .report import grouped, ratios
from .rows import Row


def plot(rows: Sequence[Row], path: Path) -> None:
    """A dot for each case and for its best peer, as multiples of the copy's time."""
    from matplotlib.figure import Figure

    kinds = grouped(rows, "kind")
    figure = Figure(figsize=(11, 1.5 + 0.28 * len(kinds)), layout="constrained")
    panels = figure.subplots(1, len(MAIN_DTYPES), sharex=True, sharey=True)
    series = [("peer", "best peer", "C1")]
    series += [(isa, f"jax_blocked, {isa}", c) for isa, c in zip(rows[0]["ours"], ("C0", "C2"))]
    for panel, dtype in zip(panels, MAIN_DTYPES):
        for rival, label, color in series:
            dots = [
                (value, position)
                for position, members in enumerate(kinds.values())
                for value in ratios(grouped(members, "group").get(dtype, []), rival, "copy")
            ]
            xs, ys = [x for x, _ in dots], [y for _, y in dots]
            panel.scatter(xs, ys, s=16, color=color, alpha=0.7, label=label)
        panel.axvline(1, color="gray", linewidth=0.8)
        panel.set(title=dtype, xscale="log", xlabel="time over a copy's")
        panel.set_xticks([1, 2, 4, 8, 16, 32], ["1", "2", "4", "8", "16", "32"])
        panel.minorticks_off()
        panel.grid(alpha=0.2)
    panels[0].set_yticks(range(len(kinds)), list(kinds))
    panels[0].invert_yaxis()
    panels[0].legend(loc="upper right")
    figure.savefig(path, dpi=90)
