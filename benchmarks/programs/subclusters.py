"""Datasets beside each other, on two subclusters of 4 CPUs. Their work is sleep."""

import time
from concurrent.futures import ThreadPoolExecutor

import measure
import ray
from ray.cluster_utils import Cluster

CPUS = 4
TASK_S = 0.1 * min(1, measure.scale())
LONG_TASK_S = 10 * TASK_S
SETTLING_S = 1.5 * measure.scale()
WINDOW_S = 4 * measure.scale()


def sleeping(subcluster, task_s):
    def sleep(batch):
        began = time.time()
        time.sleep(task_s)
        return {"began": [began], "ended": [time.time()]}

    dataset = ray.data.range(2000, override_num_blocks=2000)
    dataset.context.execution_options.label_selector = {"ray-subcluster": subcluster}
    return dataset.map_batches(sleep)


def busy_cpus(rows, start, opens):
    """Read from the time `start`, and return the mean CPUs at work in the window that `opens`."""
    time.sleep(max(0, start - time.time()))
    closes, busy_s = opens + WINDOW_S, 0
    for spell in rows.iter_rows():
        if spell["began"] > closes:
            break
        busy_s += max(0, min(spell["ended"], closes) - max(spell["began"], opens))
    return busy_s / WINDOW_S


def together(first, second, late_s=0, elsewhere=False):
    start = time.time()
    opens = start + late_s + SETTLING_S
    with ThreadPoolExecutor() as threads:
        if elsewhere:
            other = ray.remote(num_cpus=0)(busy_cpus).remote(second, start + late_s, opens).future()
        else:
            other = threads.submit(busy_cpus, second, start + late_s, opens)
        return busy_cpus(first, start, opens), other.result()


def share(task_s=TASK_S, **how):
    first, second = together(sleeping("train", TASK_S), sleeping("train", task_s), **how)
    return 100 * second / (first + second) if first + second else 0


def ingest():
    return sleeping("train", TASK_S).streaming_split(1)[0]


cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0})
for name in ("train", "other"):
    cluster.add_node(num_cpus=CPUS, labels={"ray-subcluster": name})
ray.init(address=cluster.address)
together(ingest(), sleeping("other", TASK_S))  # Starts the workers.

alone = busy_cpus(ingest(), time.time(), time.time() + SETTLING_S)
beside, _ = together(ingest(), sleeping("other", TASK_S))
measure.report(
    ingest_change=100 * abs(beside - alone) / alone if alone else 0,
    equal_share=share(),
    late_share=share(late_s=SETTLING_S),
    long_share=share(LONG_TASK_S),
    elsewhere_share=share(elsewhere=True),
)
ray.shutdown()
cluster.shutdown()
