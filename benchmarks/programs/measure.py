"""What the programs share: sizes, clocks, memory, and handing in the figures."""

import json
import os
import time
from contextlib import suppress

CPUS = 2
"""Every contender gets this many, so that figures from different machines can be compared."""

# The environment variables that the runner sets.
SCALE = "BENCHMARK_SCALE"
FIGURES_FILE = "BENCHMARK_FIGURES_FILE"
LAUNCHED_AT = "BENCHMARK_LAUNCHED_AT"


def scale():
    return float(os.environ.get(SCALE, 1))


def scaled(count):
    return max(1, round(count * scale()))


def seconds(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def per_second(work, count):
    """The rate of `work(count)`, after a tenth as much to warm up."""
    work(scaled(count / 10))
    return scaled(count) / seconds(work, scaled(count))


def processes():
    """This process and all that it started, with those that have left it to become daemons."""
    import psutil  # Late, to keep it out of the start-up figures.

    me = psutil.Process()
    found = {me, *me.children(recursive=True)}
    if mark := os.environ.get(FIGURES_FILE):
        for other in psutil.process_iter():
            with suppress(psutil.Error):
                if other.create_time() >= me.create_time() and mark in other.environ().values():
                    found.update([other, *other.children(recursive=True)])
    return found


def memory_bytes():
    """The memory of `processes()`, shared pages counted once. macOS tells only private ones."""
    import psutil

    total = 0
    for process in processes():
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            total += getattr(memory, "pss", memory.uss)
    return total


def cpu_seconds(family):
    """The CPU time so far of each process in `family` that is still there."""
    import psutil

    used = {}
    for process in family:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            used[process] = times.user + times.system
    return used


def report(**figures):
    with open(os.environ.get(FIGURES_FILE, "/dev/stdout"), "a") as file:
        print(json.dumps(figures), file=file)
