"""How soon Serve meets a burst, and how many replicas a backlog wakes from zero."""

import asyncio
import threading
import time

import measure
import ray
from ray import serve

CLIENTS, CALLS_AT_ZERO, MOST = 10, 100, 4
GIVE_UP_S = 150
IDLE_S = 30
"""Ahead of the burst, or the averages would have no quiet past to overcome."""


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Slow:
    async def __call__(self):
        await asyncio.sleep(0.3)
        return serve.get_replica_context().replica_tag


def deploy(name, **settings):
    app = Slow.options(autoscaling_config={"max_replicas": MOST, **settings}).bind()
    return serve.run(app, name=name, route_prefix=None, logging_config={"enable_access_log": False})


def running(name):
    states = serve.status().applications[name].deployments["Slow"].replica_states
    return states.get("RUNNING", 0)


def seconds_to_full_size():
    handle, ended = deploy("burst"), threading.Event()
    handle.remote().result()  # A handle is set up by its first call, which threads would race for.

    def keep_calling():
        while not ended.is_set():
            handle.remote().result()

    clients = [threading.Thread(target=keep_calling, daemon=True) for _ in range(CLIENTS)]
    time.sleep(IDLE_S * measure.scale())
    began = time.perf_counter()
    for client in clients:
        client.start()
    while running("burst") < MOST:
        assert time.perf_counter() - began < GIVE_UP_S, f"only {running('burst')} replicas run"
        time.sleep(0.05)
    seconds = time.perf_counter() - began
    ended.set()
    for client in clients:
        client.join()
    serve.delete("burst")
    return seconds


def wake_from_zero():
    """How many replicas share the backlog, and how long it takes them."""
    handle = deploy("asleep", min_replicas=0, initial_replicas=0)
    began = time.perf_counter()
    responses = [handle.remote() for _ in range(CALLS_AT_ZERO)]
    replicas = {response.result() for response in responses}
    return len(replicas), time.perf_counter() - began


if __name__ == "__main__":
    ray.init(num_cpus=measure.CPUS)
    serve.start(proxy_location="Disabled")
    full_size_s = seconds_to_full_size()
    replicas_woken, backlog_s = wake_from_zero()
    serve.shutdown()
    measure.report(full_size_s=full_size_s, replicas_woken=replicas_woken, backlog_s=backlog_s)
