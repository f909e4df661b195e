"""Runs each workload on Sunglint and on its peers, back to back, and prints the ratios."""

import argparse
import json
import math
import os
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from benchmarks import report
from benchmarks.programs import measure
from benchmarks.trial import TrialFailed, run_trial
from benchmarks.workloads import CONTENDERS, WORKLOADS

LOOPBACK_ONLY = [sys.executable, str(Path(__file__).parents[1] / "tools" / "loopback-only")]


def parse_arguments():
    listing = "\n".join(f"  {name:10}{each.title}" for name, each in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"workloads:\n{listing}\n\nexample: python -m benchmarks core --on sunglint,ray",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    add("--on", default=",".join(CONTENDERS), metavar="A,B", help="default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--scale", type=float, default=1.0, help="multiplies every count; for trying things out")
    add("--timeout", type=float, default=900, help="seconds for one program; default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also save the figures of every round")
    options = parser.parse_args()
    options.on = list(dict.fromkeys(options.on.split(",")))
    for names, known in [(options.workloads, WORKLOADS), (options.on, CONTENDERS)]:
        if unknown := [name for name in names if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of: {', '.join(known)}")
    for name in ("rounds", "scale", "timeout"):
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name} must be a number above 0")
    if options.json and not os.access(options.json.parent, os.W_OK):
        parser.error(f"--json: cannot write in {options.json.parent}")
    return options


def download_models(workloads):
    """Before the network goes. The paths stay in the environment, for the programs."""
    wanted = dict(filter(None, (WORKLOADS[name].download for name in workloads or WORKLOADS)))
    if wanted and measure.DOWNLOADS not in os.environ:
        from huggingface_hub import snapshot_download

        folders = {
            model: snapshot_download(model, allow_patterns=wanted[model]) for model in wanted
        }
        os.environ[measure.DOWNLOADS] = json.dumps(folders)


def move_to_a_private_network():
    """Start this command again under loopback-only, so that every contender runs alike."""
    if not os.environ.get("SUNGLINT_LOOPBACK_ONLY") and _can_isolate():
        os.execv(sys.executable, [*LOOPBACK_ONLY, sys.executable, *sys.orig_argv[1:]])


def why_it_cannot_start(contender):
    if contender.needs is None:
        return None
    if not PathFinder.find_spec(contender.needs, [*sys.path, contender.packages or ""]):
        return f"The package {contender.needs} is not installed"
    if not os.environ.get("SUNGLINT_LOOPBACK_ONLY"):
        return "It is started only under tools/loopback-only, which cannot isolate it here"
    return None


def _can_isolate():
    return subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode == 0


def run_rounds(name, contenders, options):
    """Each contender's figures, a dict for each round, or None if it failed."""
    trials = {contender: [] for contender in contenders}
    for number in range(options.rounds):
        # Each goes first in turn, so that a machine that warms up or slows down favours none.
        first = number % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            if trials[contender] is None:
                continue
            print(f"{name}: round {number + 1} of {options.rounds} on {contender}", file=sys.stderr)
            program = WORKLOADS[name].programs[contender]
            try:
                figures = run_trial(CONTENDERS[contender], program, options.scale, options.timeout)
            except TrialFailed as failure:
                print(failure, file=sys.stderr)
                trials[contender] = None
            else:
                trials[contender].append(figures)
    return trials


def main():
    options = parse_arguments()
    download_models(options.workloads)
    move_to_a_private_network()
    machine = report.describe_machine()
    print(f"{machine}\nRounds: {options.rounds}. {report.LEGEND}")
    if options.scale != 1:
        print(f"Every count is multiplied by {options.scale:g}: these are not the real figures.")
    chosen = []
    for each in options.on:
        if reason := why_it_cannot_start(CONTENDERS[each]):
            print(f"{CONTENDERS[each].title} is left out. {reason}.")
        else:
            chosen.append(each)
    results = {}
    for name in options.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        if contenders := [each for each in workload.programs if each in chosen]:
            results[name] = run_rounds(name, contenders, options)
            print(f"\n### {workload.title}\n\n{report.table(workload, results[name])}", flush=True)
            if options.json:
                saved = {"machine": machine, "scale": options.scale, "results": results}
                options.json.write_text(json.dumps(saved, indent=2) + "\n")
    if not results:
        return "Nothing was measured: these workloads run on none of these contenders."
    return int(any(None in trials.values() for trials in results.values()))


if __name__ == "__main__":
    sys.exit(main())
