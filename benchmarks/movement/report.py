"""Turns the benchmark's rows into Markdown tables and a plot."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from .cases import DTYPES
from .rivals import PEERS
from .sections import Row

Ratio = Callable[[Row], float | None]


def _ratio(top: str, bottom: str) -> Ratio:
    def ratio(row: Row) -> float | None:
        seconds = dict(row["seconds"])
        if peers := [seconds[name] for name in PEERS if name in seconds]:
            seconds["peer"] = min(peers)
        return seconds[top] / seconds[bottom] if top in seconds and bottom in seconds else None

    return ratio


_over_copy, _speedup = _ratio("ours", "copy"), _ratio("peer", "ours")


def _summary(rows: Iterable[Row], ratio: Ratio, how: Callable = statistics.geometric_mean) -> str:
    values = [value for row in rows if (value := ratio(row))]
    return f"{how(values):.2f}" if values else "-"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [header, *lines]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _cases(rows: Sequence[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["seconds"]))

    def line(row: Row) -> list[str]:
        times = [f"{row['seconds'][n] * 1e6:.0f}" if n in row["seconds"] else "-" for n in names]
        return [row["name"], *times, _summary([row], _over_copy), _summary([row], _speedup)]

    header = ["case", *(f"{name} µs" for name in names), "over copy", "speed-up"]
    return _table(header, map(line, rows))


def _by_kind(rows: Sequence[Row]) -> dict[str, list[Row]]:
    kinds: dict[str, list[Row]] = {}
    for row in rows:
        kinds.setdefault(row["kind"], []).append(row)
    return kinds


def _kinds(rows: Sequence[Row]) -> str:
    columns = [(ratio, dtype) for ratio in (_over_copy, _speedup) for dtype in DTYPES]
    header = [
        "kind",
        *(f"{what} {dtype}" for what in ("over copy", "speed-up") for dtype in DTYPES),
    ]
    lines = [
        [kind, *(_summary([r for r in group if r["dtype"] == d], ratio) for ratio, d in columns)]
        for kind, group in {**_by_kind(rows), "all": rows}.items()
    ]
    return _table(header, lines)


def _figures(results: dict[str, list[Row]]) -> str:
    main, avx2, small, packing, large = (
        results.get(name, []) for name in ("main", "avx2", "small", "packing", "large")
    )
    parts = [row for row in main if row["operation"] == "shuffle_parts"]
    f32 = [row for row in main if row["dtype"] == "f32"]

    def per_byte(row: Row) -> float | None:
        first = large[0]
        cost = row["seconds"]["ours"] / row["bytes"]
        return cost * first["bytes"] / first["seconds"]["ours"]

    def growth(row: Row) -> float:
        return row["peak_growth"] / row["bytes"]

    figures = [
        ("time over the copy's, geometric mean", _summary(main, _over_copy)),
        ("time over the copy's, worst case", _summary(main, _over_copy, max)),
        ("speed-up over the best peer, geometric mean", _summary(main, _speedup)),
        ("speed-up over the best peer, f32", _summary(f32, _speedup)),
        ("speed-up over the best peer, worst case", _summary(main, _speedup, min)),
        ("speed-up over oneDNN, both capped to AVX2", _summary(avx2, _speedup)),
        ("shuffle_parts over the copy, geometric mean", _summary(parts, _over_copy)),
        ("shuffle_parts over the copy, worst case", _summary(parts, _over_copy, max)),
        ("small tensors: speed-up over jnp, worst case", _summary(small, _speedup, min)),
        ("eager over jitted, worst case", _summary(small, _ratio("eager", "ours"), max)),
        ("packing over a copy of its result", _summary(packing, _over_copy)),
        ("packing: speed-up over jnp", _summary(packing, _speedup)),
        ("200 MB into a fresh result: speed-up over jnp", _summary(large, _speedup)),
        ("time per byte at 2 GB over that at 200 MB", _summary(large[1:], per_byte)),
        ("peak memory growth over the result's size", _summary(large, growth, max)),
    ]

    return _table(["figure", "measured"], [line for line in figures if line[1] != "-"])


def markdown(results: dict[str, list[Row]]) -> str:
    tables = {f"Cases: {name}": _cases(rows) for name, rows in results.items() if rows}
    if results.get("main"):
        tables["Geometric means by kind"] = _kinds(results["main"])
    tables["Summary"] = _figures(results)
    return "\n".join(f"## {title}\n\n{table}\n" for title, table in tables.items())


def plot(rows: Sequence[Row], path: Path) -> None:
    """A dot for each case and for its best peer, as multiples of the copy's time."""
    from matplotlib.figure import Figure

    kinds = _by_kind(rows)
    figure = Figure(figsize=(11, 1.5 + 0.28 * len(kinds)), layout="constrained")
    panels = figure.subplots(1, len(DTYPES), sharex=True, sharey=True)
    series = {"best peer": (_ratio("peer", "copy"), "C1"), "jax_blocked": (_over_copy, "C0")}
    for panel, dtype in zip(panels, DTYPES):
        for label, (ratio, color) in series.items():
            dots = [
                (value, position)
                for position, group in enumerate(kinds.values())
                for row in group
                if row["dtype"] == dtype and (value := ratio(row))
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
