"""Turns the trials' figures into Markdown: medians, their spread, and ratios."""

import platform
import statistics
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

import sunglint
from benchmarks.workloads import CONTENDERS, SUNGLINT

# Each gives a column of ratios, where both of its contenders ran.
COMPARISONS = [(SUNGLINT, peer) for peer in CONTENDERS if peer not in (SUNGLINT, "ray-engine")]
COMPARISONS.append(("ray-engine", "ray"))

LEGEND = (
    "Figures are medians, ± half the range between rounds. "
    'In a column "A vs B", more than 1x means that A is better.'
)


def describe_machine():
    processor = platform.machine()
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                processor = line.partition(":")[2].strip()
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
    versions = [f"Python {platform.python_version()}", f"Sunglint {sunglint.__version__}"]
    for package in ("Ray", "NumPy", "PyArrow", "torch", "Polars", "Daft", "mosec"):
        path = [*sys.path, CONTENDERS["daft"].packages]
        if found := next(iter(metadata.distributions(name=package, path=path)), None):
            versions.append(f"{package} {found.version}")
    return (
        f"{processor}, {cores} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()} {platform.release()}. {', '.join(versions)}."
    )


def table(workload, trials):
    """`trials` holds, for each contender, one dict of figures a round, or None if it failed."""
    pairs = [pair for pair in COMPARISONS if all(trials.get(name) for name in pair)]
    header = [
        "",
        *(CONTENDERS[name].title for name in trials),
        *(f"{CONTENDERS[a].title} vs {CONTENDERS[b].title}" for a, b in pairs),
    ]
    rows = []
    for key, figure in workload.figures.items():
        samples = {
            name: [figures[key] for figures in rounds or () if key in figures]
            for name, rounds in trials.items()
        }
        summary = _exact if figure.more_is_better is None else _summary
        rows.append(
            [
                figure.title,
                *("failed" if trials[name] is None else summary(samples[name]) for name in trials),
                *(_ratio(samples[a], samples[b], figure.more_is_better) for a, b in pairs),
            ]
        )
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        f"| {' | '.join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])} |"
        for row in [header, rule, *rows]
    )


def _summary(samples):
    if not samples:
        return ""
    median = statistics.median(samples)
    if len(samples) == 1 or median == 0:
        return _number(median)
    return f"{_number(median)} ±{(max(samples) - min(samples)) / 2 / abs(median):.0%}"


def _exact(samples):
    return ", ".join(map(repr, sorted(set(samples))))


def _ratio(ours, theirs, more_is_better):
    if not ours or not theirs:
        return ""
    if more_is_better is None:
        return "the same" if len({*ours, *theirs}) == 1 else "DIFFERENT"
    above, below = map(statistics.median, (ours, theirs) if more_is_better else (theirs, ours))
    return f"{_number(above / below)}x" if below else ""


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
