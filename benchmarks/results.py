"""Keeps each suite's latest rows, and ranks them all in a table and a chart."""

import json
from statistics import geometric_mean

from matplotlib.figure import Figure


def save(folder, suite, rows):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{suite}.json").write_text(json.dumps(rows))


def _ratio(row):
    return f"**{row['ratio']:.2f}**" if row["ratio"] < 1 else f"{row['ratio']:.2f}"


def _table(heads, lines):
    return "".join(f"| {' | '.join(line)} |\n" for line in (heads, ["---"] * len(heads), *lines))


def _grids(suites):
    grids = {}
    for row in (row for rows in suites.values() for row in rows if row["cell"]):
        table, line, column = row["cell"]
        grids.setdefault(table, {}).setdefault(line, {})[column] = _ratio(row)
    for title, lines in grids.items():
        heads = [title, *next(iter(lines.values()))]
        yield _table(heads, [[name, *cells.values()] for name, cells in lines.items()])


def summarise(folder):
    suites = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    suites = {name: rows for name, rows in suites.items() if rows}
    ranked = sorted((row for rows in suites.values() for row in rows), key=lambda row: row["ratio"])
    if not ranked:
        return
    listed = [
        [row["title"], f"{row['seconds'] * 1e3:.3g}", row["peer"], _ratio(row)]
        for row in ranked
        if not row["cell"]
    ]
    tables = [_table(["Row", "adamite, ms", "Fastest peer", "Speed-up"], listed), *_grids(suites)]
    (folder / "rows.md").write_text("\n".join(tables))

    mean = geometric_mean(row["ratio"] for row in ranked)
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, rows in suites.items():
        axes.semilogx([row["ratio"] for row in rows], [name] * len(rows), "o", alpha=0.6)
    axes.axvline(1, color="0.3")
    axes.axvline(mean, color="0.3", linestyle="--", label=f"geometric mean, {mean:.2f}")
    axes.set(xlabel="speed, as a multiple of the fastest peer's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(loc="upper left")
    figure.savefig(folder / "speed.png", dpi=90)
    behind = sum(row["ratio"] < 1 for row in ranked)
    print(f"\n{len(ranked)} rows in {folder}: {mean:.2f}x the fastest peer, {behind} behind")
