"""Many actors at once, each in a process of its own."""

import os
import time

import measure
import ray

COUNT = measure.scaled(500)


@ray.remote
class Resident:
    def process_id(self):
        return os.getpid()


ray.init(num_cpus=measure.CPUS)
memory_before = measure.memory_bytes()

began = time.perf_counter()
residents = [Resident.remote() for _ in range(COUNT)]
process_ids = ray.get([resident.process_id.remote() for resident in residents])
all_ready_s = time.perf_counter() - began

assert len(set(process_ids)) == COUNT
each_bytes = (measure.memory_bytes() - memory_before) / COUNT
measure.report(all_ready_s=all_ready_s, each_mb=each_bytes / 1e6)
