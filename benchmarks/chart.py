"""Draws the README's chart: `python -m benchmarks.chart FIGURES.json OUT.svg`."""

import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.workloads import SUNGLINT, WORKLOADS

SHOWN = [
    ("start", "since_launch_s", "First result", "s"),
    ("start", "idle_mb", "Idle memory", "MB"),
    ("core", "tasks", "Tasks", "a second"),
    ("core", "actor_round_trips", "Actor round trips", "a second"),
    ("data", "map_s", "Data: map and write", "s"),
    ("data", "sort_s", "Data: sort and write", "s"),
    ("inference", "images", "Data: ResNet-18", "images a second"),
    ("train", "first_step_s", "Train: first step", "s"),
    ("train", "recovery_s", "Train: recovery from a kill", "s"),
    ("serve", "per_s_64", "Serve: empty requests", "a second"),
    ("embedding", "per_s", "Serve: MiniLM", "sentences a second"),
]
"""Each bar's workload, figure, label and unit. The real models are here because they gain least."""


class Bar(NamedTuple):
    label: str
    ratio: float
    detail: str


def bars(results):
    """One for each figure of SHOWN that both Sunglint and Ray have."""
    for workload, key, label, unit in SHOWN:
        trials = results.get(workload, {})
        if trials.get(SUNGLINT) and trials.get("ray"):
            ours, rays = (
                statistics.median(figures[key] for figures in trials[name])
                for name in (SUNGLINT, "ray")
            )
            ratio = ours / rays if WORKLOADS[workload].figures[key].more_is_better else rays / ours
            yield Bar(label, ratio, f"{_rounded(ours)} against {_rounded(rays)} {unit}")


def draw(shown, path):
    figure = Figure(figsize=(8, 0.9 + 0.32 * len(shown)), layout="constrained")
    axes = figure.subplots()
    ratios = [bar.ratio for bar in shown]
    axes.barh([bar.label for bar in shown], [each - 1 for each in ratios], 0.6, 1, color="#d98a1f")
    for place, bar in enumerate(shown):
        words = f"{_rounded(bar.ratio, 2)}x ({bar.detail})"
        end = (max(1, bar.ratio), place)
        axes.annotate(words, end, (5, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set(xscale="log", xlim=(min(1, *ratios), 12 * max(ratios)))
    axes.set_xticks([1, 10, 100], ["Ray", "10x", "100x"])
    axes.set_xlabel("How many times better than Ray with its defaults (log scale)")
    axes.invert_yaxis()
    axes.minorticks_off()
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})


def _rounded(value, digits=3):
    return f"{float(f'{value:.{digits}g}'):,g}"


def main(figures, out):
    if not (shown := list(bars(json.loads(Path(figures).read_text())["results"]))):
        return f"{figures} has none of the chart's figures for both Sunglint and Ray."
    return draw(shown, out)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 3 else __doc__)
