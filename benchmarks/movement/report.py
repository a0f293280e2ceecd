"""Turns the benchmark's rows into Markdown tables."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from .cases import MAIN_DTYPES
from .rows import NOTABLE_LEAD, Row, best_peer

Results = dict[str, list[Row]]

_TINY_BYTES = 4096


def ratios(rows: Iterable[Row], top: str, bottom: str) -> list[float]:
    """Of two rivals' times, in each row that has both. "peer" is the row's best peer."""
    times = ({**row["seconds"], "peer": best_peer(row["seconds"])} for row in rows)
    return [t[top] / t[bottom] for t in times if t.get(top, 0) and t.get(bottom, 0)]


def grouped(rows: Iterable[Row], key: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.get(key, ""), []).append(row)
    return groups


def _figure(values: Sequence[float], how: Callable = statistics.geometric_mean) -> str:
    return f"{how(values):.2f}" if values else "-"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [header, *lines]
    widths = [max(map(len, column)) for column in zip(*cells)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _cases(rows: Sequence[Row]) -> str:
    names, ours = list(dict.fromkeys(n for row in rows for n in row["seconds"])), rows[0]["ours"]
    columns = {f"{name} over copy": (name, "copy") for name in ours}
    columns |= {f"{name} speed-up": ("peer", name) for name in ours}
    columns = {title: pair for title, pair in columns.items() if ratios(rows, *pair)}

    def line(row: Row) -> list[str]:
        times = [f"{row['seconds'][n] * 1e6:.1f}" if n in row["seconds"] else "-" for n in names]
        figures = [_figure(ratios([row], *pair)) for pair in columns.values()]
        return [row["name"], *times, *figures, "yes" if row["rerun"] else ""]

    return _table(["case", *(f"{name} µs" for name in names), *columns, "rerun"], map(line, rows))


def _kinds(rows: Sequence[Row], ours: str) -> str:
    pairs = {"over copy": (ours, "copy"), "speed-up": ("peer", ours)}
    columns = [(what, dtype) for what in pairs for dtype in MAIN_DTYPES]
    columns = [(what, dtype) for what, dtype in columns if ratios(rows, *pairs[what])]

    def line(kind: str, members: Sequence[Row]) -> list[str]:
        by_dtype = grouped(members, "group")
        return [kind, *(_figure(ratios(by_dtype.get(d, []), *pairs[what])) for what, d in columns)]

    kinds = {**grouped(rows, "kind"), "all": rows}
    return _table(["kind", *map(" ".join, columns)], (line(*item) for item in kinds.items()))


def _summary(results: Results) -> str:
    def line(section: str, ours: str, group: str, rows: Sequence[Row]) -> list[str]:
        over_copy, leads = ratios(rows, ours, "copy"), ratios(rows, ours, "peer")
        ahead = str(sum(lead > NOTABLE_LEAD for lead in leads)) if leads else "-"
        figures = [_figure(over_copy), _figure(over_copy, max), _figure(ratios(rows, "peer", ours))]
        return [section, ours, group, str(len(rows)), *figures, _figure(leads, max), ahead]

    header = ["section", "ours", "group", "cases", "over copy", "worst", "speed-up"]
    header += ["peer's worst lead", f"leads over {NOTABLE_LEAD - 1:.0%}"]
    lines = [
        line(section, ours, *group)
        for section, rows in results.items()
        for ours in rows[0]["ours"]
        for group in grouped(rows, "group").items()
    ]
    return (
        f"{_table(header, lines)}\n\nOver copy and speed-up (over the best peer) are geometric "
        "means. A lead is our time over the best peer's.\nOnly the section avx2 caps the peers too."
    )


def _scaling(rows: Sequence[Row]) -> str:
    names, counts = list(rows[0]["seconds"]), grouped(rows, "group")
    first = next(iter(counts.values()))

    def gain(name: str, members: Sequence[Row]) -> str:
        return _figure([a["seconds"][name] / b["seconds"][name] for a, b in zip(first, members)])

    lines = [[count, *(gain(name, members) for name in names)] for count, members in counts.items()]
    return _table(["", *names], lines)


def _other_figures(results: Results) -> list[list[str]]:
    small, large = results.get("small", []), results.get("large", [])
    tiny = [row["seconds"] for row in small if row["bytes"] < _TINY_BYTES]
    converted = (
        ratios(results.get("convert", []), results["convert"][0]["ours"][0], "plain")
        if "convert" in results
        else []
    )
    eager = ratios(small, "eager", small[0]["ours"][0]) if small else []
    per_byte = [row["seconds"][row["ours"][0]] / row["bytes"] for row in large]
    figures = {
        "eager over jitted, worst case": eager,
        "µs over an empty call at 1.5 KB, worst case": [
            (t[small[0]["ours"][0]] - t["empty"]) * 1e6 for t in tiny
        ],
        "conversion over the plain move, geometric mean": converted
        and [statistics.geometric_mean(converted)],
        "time per byte at 2 GB over that at 200 MB": [cost / per_byte[0] for cost in per_byte[1:]],
        "peak memory growth over the result's size": [r["peak_growth"] / r["bytes"] for r in large],
    }
    return [[title, _figure(values, max)] for title, values in figures.items() if values]


def markdown(results: Results) -> str:
    """Each section of `results` must have a row."""
    tables = {f"Cases: {section}": _cases(rows) for section, rows in results.items()}
    for section in ("main", "cache"):
        for ours in results[section][0]["ours"] if section in results else ():
            tables[f"Geometric means by kind: {section}, {ours}"] = _kinds(results[section], ours)
    if "threads" in results:
        tables["Speed-up over one thread"] = _scaling(results["threads"])
    if figures := _other_figures(results):
        tables["Other figures"] = _table(["figure", "measured"], figures)
    tables["Summary"] = _summary(results)
    return "\n".join(f"## {title}\n\n{table}\n" for title, table in tables.items())
