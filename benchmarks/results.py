"""Keeps each suite's latest rows, and ranks them all in a table and a chart."""

import json
from statistics import geometric_mean

from matplotlib.figure import Figure


def save(folder, suite, rows):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{suite}.json").write_text(json.dumps(rows))


def summarise(folder):
    suites = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    suites = {name: rows for name, rows in suites.items() if rows}
    ranked = sorted((row for rows in suites.values() for row in rows), key=lambda row: row["ratio"])
    if not ranked:
        return
    lines = ["| Row | adamite, ms | Fastest peer | Speed-up |", "| --- | --- | --- | --- |"]
    lines += [
        f"| {r['title']} | {r['seconds'] * 1e3:.3g} | {r['peer']} | {r['ratio']:.2f} |"
        for r in ranked
    ]
    (folder / "rows.md").write_text("\n".join(lines) + "\n")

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
