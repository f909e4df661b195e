"""The usual loop that handles results as they come. Each `wait` is given all that remain."""

import measure
import ray


@ray.remote
def identity(value):
    return value


def take_one_at_a_time(count):
    remaining = [identity.remote(number) for number in range(count)]
    taken = []
    while remaining:
        (ready,), remaining = ray.wait(remaining)
        taken.append(ray.get(ready))
    assert sorted(taken) == list(range(count))


ray.init(num_cpus=measure.CPUS)
measure.report(results=measure.per_second(take_one_at_a_time, 10_000))
