"""Whether a task costs more, in time or memory, when ten times as many are queued."""

import fcntl
import tempfile
import time

import measure
import ray


@ray.remote
def identity(value):
    return value


@ray.remote
def occupy_a_cpu(gate_path):
    with open(gate_path) as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)


def wait_until_every_cpu_is_taken():
    while ray.available_resources().get("CPU"):
        time.sleep(0.01)


def cost_of_a_task(count):
    """Microseconds to submit, run and fetch one of `count` tasks, and its bytes while queued."""
    with ray.init(num_cpus=measure.CPUS), tempfile.NamedTemporaryFile() as gate:
        ray.get([identity.remote(number) for number in range(measure.scaled(2_000))])
        fcntl.flock(gate, fcntl.LOCK_EX)
        occupants = [occupy_a_cpu.remote(gate.name) for _ in range(measure.CPUS)]
        wait_until_every_cpu_is_taken()
        memory_before = measure.memory_bytes()

        began = time.perf_counter()
        refs = [identity.remote(number) for number in range(count)]
        ray.available_resources()  # Answered only when the scheduler has taken in the tasks.
        submit_s = time.perf_counter() - began

        held_bytes = measure.memory_bytes() - memory_before
        assert not ray.wait([refs[0], refs[-1]], timeout=0)[0], "the tasks did not stay queued"

        began = time.perf_counter()
        fcntl.flock(gate, fcntl.LOCK_UN)
        results = ray.get(refs)
        drain_s = time.perf_counter() - began

        assert results == list(range(count))
        ray.get(occupants)
    return (submit_s + drain_s) / count * 1e6, held_bytes / count


# The long queue is first: after the short one, it would reuse freed memory and seem smaller.
long_us, long_bytes = cost_of_a_task(measure.scaled(1_000_000))
short_us, _ = cost_of_a_task(measure.scaled(100_000))
measure.report(
    short_us=short_us, long_us=long_us, long_over_short=long_us / short_us, long_bytes=long_bytes
)
