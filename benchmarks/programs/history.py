"""How much of a 200,000-task job the state API accounts for, and how soon it answers."""

import time

import measure
import ray
from ray.util import state

BATCH, BATCHES, FAIL_EVERY = measure.scaled(10_000), 20, 1_000


@ray.remote(max_retries=0)
def work(number):
    if number % FAIL_EVERY == 0:
        raise ValueError(number)


def timed(query, **arguments):
    began = time.perf_counter()
    answer = query(raise_on_missing_output=False, **arguments)
    return answer, 1000 * (time.perf_counter() - began)


ray.init(num_cpus=measure.CPUS)
tasks = BATCH * BATCHES
for first in range(0, tasks, BATCH):
    refs = [work.remote(number) for number in range(first, first + BATCH)]
    ray.wait(refs, num_returns=len(refs))
time.sleep(3 * min(1, measure.scale()))  # Ray's workers report once a second.

summary, summary_ms = timed(state.summarize_tasks)
failed, list_ms = timed(state.list_tasks, filters=[("state", "=", "FAILED")], limit=1_000)
counted = sum(summary["cluster"]["summary"]["work"]["state_counts"].values())
measure.report(
    counted=100 * counted / tasks,
    failures_found=100 * len(failed) / len(range(0, tasks, FAIL_EVERY)),
    summary_ms=summary_ms,
    list_ms=list_ms,
)
