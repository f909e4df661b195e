"""How soon the first result comes, and what an idle session costs."""

# ruff: noqa: E402 - the clock starts before Ray is imported.

import os
import time

FIRST_LINE_AT = time.time()

import measure
import ray


@ray.remote
def answer():
    return 42


ray.init(num_cpus=measure.CPUS)
assert ray.get(answer.remote()) == 42
answered_at = time.time()

time.sleep(4 * measure.scale())  # Start-up work that goes on in the background is not idling.
family = measure.processes()
idle_s = 5 * measure.scale()
before = measure.cpu_seconds(family)
time.sleep(idle_s)
cpu_used = sum(after - before[each] for each, after in measure.cpu_seconds(family).items())

measure.report(
    # `sunglint run` has imported Sunglint before the first line, so only this figure includes it.
    since_launch_s=answered_at - float(os.environ.get(measure.LAUNCHED_AT, FIRST_LINE_AT)),
    since_first_line_s=answered_at - FIRST_LINE_AT,
    idle_mb=measure.memory_bytes() / 1e6,
    idle_cpu=100 * cpu_used / idle_s,
    processes=len(family),
)
