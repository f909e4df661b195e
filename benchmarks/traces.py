"""Judges the autoscaler on a real trace and on made-up traffic, beside Ray's rule and Knative's.

Example: python -m benchmarks.traces AzureLLMInferenceTrace_code.csv --only trace,synthetic
"""

import argparse
import itertools
import math
import subprocess
import sys
from pathlib import Path

from benchmarks.__main__ import LOOPBACK_ONLY
from benchmarks.traces_synthetic import SHAPES, traffic
from sunglint.cli.output import show_table
from sunglint.serve._replay.comparison import KNATIVE, OURS, RAY, compare, compare_rules, summary
from sunglint.serve._replay.simulation import Setting
from sunglint.serve._replay.traces import read_csv
from sunglint.serve.config import AutoscalingConfig

AZURE_SERVICE = "ContextTokens / 10000 + 0.03 * GeneratedTokens"
STARTUPS_S = (1, 10)
# How many requests run at the peak, and the seconds that each takes.
LOADS = ((1, 0.5), (3, 1.0), (10, 1.0), (40, 3.0))


def show(rows):
    show_table(rows, list(rows[0]))


def verdict(met):
    return "met" if met else "MISSED"


def cost_and_p99(outcome):
    return outcome.replica_seconds, outcome.wait_percentiles(99)[0]


def on_the_trace(options):
    requests = read_csv(options.trace, options.service)
    targets = []
    for startup_s in STARTUPS_S:
        outcomes = compare(requests, AutoscalingConfig(max_replicas=64), Setting(startup_s), None)
        print(f"\nThe trace, with a start-up of {startup_s} s")
        show([summary(*each) for each in outcomes.items()])
        ours, ray, knative = (cost_and_p99(outcomes[name]) for name in (OURS, RAY, KNATIVE))
        for target, met in {
            "no more replica-seconds than either": ours[0] <= min(ray[0], knative[0]),
            "a p99 wait of at most half Ray's": ours[1] <= ray[1] / 2,
            "a p99 wait below Knative's": ours[1] < knative[1],
        }.items():
            print(f"{verdict(met)}: {target}")
            targets.append(met)
    return all(targets)


def on_synthetic_traffic(options):
    rows = []
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for shape, (load, service_s), startup_s in itertools.product(SHAPES, LOADS, STARTUPS_S):
        # Each rule starts at the right size, or the first minute would decide the result.
        first = max(1, math.ceil(SHAPES[shape](0) * load / 2))
        config = AutoscalingConfig(initial_replicas=first, max_replicas=64)
        runs = [
            compare_rules(traffic(shape, load, service_s, seed), config, Setting(startup_s))
            for seed in seeds
        ]
        row = {"traffic": shape, "peak": load, "start_s": startup_s}
        means = {}
        for name in (OURS, RAY, KNATIVE):
            costs, waits = zip(*(cost_and_p99(run[name]) for run in runs), strict=True)
            changes = sum(len(run[name].changes) for run in runs) / len(runs)
            means[name] = sum(costs) / len(runs), sum(waits) / len(runs)
            row[name] = f"{means[name][0]:6,.0f} {means[name][1]:5.2f} s {changes:3.0f}"
        (cost, wait), (least, its_wait) = means[OURS], min(means[RAY], means[KNATIVE])
        row |= {"ratio": f"{cost / least:.2f}", "cost": verdict(cost <= 1.1 * least)}
        rows.append(row | {"wait": verdict(wait <= its_wait)})
    print(f"\nReplica-seconds, p99 wait and changes in 30 minutes: the mean of {len(seeds)} seeds")
    show(rows)
    print(
        "Targets: at most 1.1 times the cost of the cheaper rival, and no longer a wait than its."
    )
    for target in ("cost", "wait"):
        print(f"{target}: met in {sum(row[target] == 'met' for row in rows)} of {len(rows)}")
    return all(row["cost"] == row["wait"] == "met" for row in rows)


def in_a_process(module, prefix=()):
    def run(options):
        print(flush=True)
        command = [*prefix, sys.executable, "-m", module, str(options.trace), options.service]
        return subprocess.run(command, check=False).returncode == 0

    return run


PARTS = {
    "trace": on_the_trace,
    "synthetic": on_synthetic_traffic,
    "ray": in_a_process("benchmarks.traces_ray", LOOPBACK_ONLY),
    "live": in_a_process("benchmarks.traces_live"),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.traces", description=__doc__)
    add = parser.add_argument
    add("trace", type=Path, help="a CSV of arrivals, such as Azure's LLM inference trace for code")
    add("--service", default=AZURE_SERVICE, help="each request's seconds; default: %(default)s")
    add("--only", default=",".join(PARTS), metavar="A,B", help="default: %(default)s")
    add("--seeds", type=int, default=3, choices=range(1, 101), metavar="N", help="default: 3")
    add("--first-seed", type=int, default=1, help="default: 1; the rule was tuned on 0")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(PARTS):
        parser.error(f"{unknown.pop()!r} is not one of: {', '.join(PARTS)}")
    try:
        missed = [name for name in options.only.split(",") if not PARTS[name](options)]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    sys.exit(f"\nTargets were missed in: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
