"""The overhead of tasks, actors and objects. Every result is checked."""

import measure
import numpy as np
import ray

ARRAY_BYTES = 100_000_000


@ray.remote
def identity(value):
    return value


@ray.remote
def ends(array):
    return int(array[0]), int(array[-1])


@ray.remote
class Tally:
    def __init__(self):
        self.calls = 0

    def bump(self):
        self.calls += 1
        return self.calls


def tasks(count):
    refs = [identity.remote(number) for number in range(count)]
    assert ray.get(refs) == list(range(count))


def task_round_trips(count):
    for number in range(count):
        assert ray.get(identity.remote(number)) == number


def actor_calls(count):
    replies = ray.get([tally.bump.remote() for _ in range(count)])
    assert replies == list(range(replies[0], replies[0] + count))


def actor_round_trips(count):
    replies = [ray.get(tally.bump.remote()) for _ in range(count)]
    assert replies[-1] - replies[0] == count - 1


def new_actors(count):
    for _ in range(count):
        newcomer = Tally.remote()
        assert ray.get(newcomer.bump.remote()) == 1
        ray.kill(newcomer)


def shared_arrays(count):
    for _ in range(count):
        assert ray.get(ends.remote(ray.put(array))) == (0, len(array) - 1)


ray.init(num_cpus=measure.CPUS)
tally = Tally.remote()
array = np.arange(ARRAY_BYTES // 8, dtype=np.int64)
measure.report(
    tasks=measure.per_second(tasks, 20_000),
    task_round_trips=measure.per_second(task_round_trips, 2_000),
    actor_calls=measure.per_second(actor_calls, 20_000),
    actor_round_trips=measure.per_second(actor_round_trips, 2_000),
    new_actors=measure.per_second(new_actors, 10),
    shared_gb=measure.per_second(shared_arrays, 20) * ARRAY_BYTES / 1e9,
)
