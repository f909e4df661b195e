"""Whether finished tasks leave anything in memory."""

import measure
import ray

BATCH = measure.scaled(10_000)


@ray.remote
def identity(value):
    return value


def run_batches(count):
    for _ in range(count):
        assert ray.get([identity.remote(number) for number in range(BATCH)]) == list(range(BATCH))


ray.init(num_cpus=measure.CPUS)
memory, busy_s = {}, 0
for figure, batches in {"early_mb": 10, "halfway_mb": 40, "final_mb": 50}.items():
    busy_s += measure.seconds(run_batches, batches)
    memory[figure] = measure.memory_bytes() / 1e6
measure.report(**memory, tasks=100 * BATCH / busy_s)
