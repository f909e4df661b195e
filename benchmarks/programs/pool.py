"""The two task figures of core.py, on the standard library's process pool."""

from concurrent.futures import ProcessPoolExecutor

import measure


def identity(value):
    return value


def tasks(count):
    futures = [pool.submit(identity, number) for number in range(count)]
    assert [future.result() for future in futures] == list(range(count))


def task_round_trips(count):
    for number in range(count):
        assert pool.submit(identity, number).result() == number


if __name__ == "__main__":
    with ProcessPoolExecutor(measure.CPUS) as pool:
        measure.report(
            tasks=measure.per_second(tasks, 20_000),
            task_round_trips=measure.per_second(task_round_trips, 2_000),
        )
