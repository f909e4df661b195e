"""What recording 1,000,000 tasks costs: in throughput, on disk, and beside a busy reader."""

import statistics
import subprocess
import sys
import time

import measure
import ray
from ray.util import state

BATCH, BATCHES_A_TURN, TURNS = measure.scaled(10_000), 10, 10
ROUND_TRIPS = max(20, measure.scaled(2_000))

BUSY_LOOP = "print(flush=True)\nwhile True: pass"
QUERY_LOOP = """
from sunglint.util import state
print(flush=True)
while True:
    state.summarize_tasks()
    state.list_tasks(filters=[("state", "=", "FAILED")])
    state.list_tasks(order_by="-duration_ms")
"""


@ray.remote
def nothing():
    pass


def run_turn(function):
    for _ in range(BATCHES_A_TURN):
        ray.get([function.remote() for _ in range(BATCH)])
    state.summarize_tasks()  # The turn also pays for whatever the writer has left to do.


def round_trips_beside(program):
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            times = [measure.seconds(lambda: ray.get(nothing.remote())) for _ in range(ROUND_TRIPS)]
            assert other.poll() is None
        finally:
            other.kill()
    return times


def p99_ms(times):
    return 1000 * statistics.quantiles(times, n=100)[-1]


ray.init(num_cpus=measure.CPUS)
unrecorded = nothing.options(enable_task_events=False)
run_turn(unrecorded)
# Turns alternate, so that a machine that speeds up or slows down favours neither.
with_s = without_s = 0
for _ in range(TURNS):
    without_s += measure.seconds(run_turn, unrecorded)
    with_s += measure.seconds(run_turn, nothing)
tasks = TURNS * BATCHES_A_TURN * BATCH
[counters] = state.history_counters()["attempts"]
assert counters["received"] == tasks

pages = [{"order_by": "-duration_ms"}, {"offset": tasks - 1}, {"since": time.time() - 1}]
pages += [{"filters": [(column, "=", "1")]} for column in ("name", "worker_pid", "actor_id")]
slowest_page_s = max(measure.seconds(lambda page=page: state.list_tasks(**page)) for page in pages)

beside_loop, beside_queries = [], []
for _ in range(3):
    beside_loop += round_trips_beside(BUSY_LOOP)
    beside_queries += round_trips_beside(QUERY_LOOP)

ray.shutdown()
session = state.list_sessions()[0]
measure.report(
    dropped=counters["dropped"],
    tasks=tasks / with_s,
    throughput_lost=100 * (1 - without_s / with_s),
    bytes_a_task=session["size_bytes"] / session["attempts"],
    slowest_page_ms=1000 * slowest_page_s,
    p99_beside_loop_ms=p99_ms(beside_loop),
    p99_beside_queries_ms=p99_ms(beside_queries),
)
