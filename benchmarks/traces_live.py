"""Plays a sped-up part of a trace against a real deployment, and compares it with its replay."""

import asyncio
import statistics
import sys
import time
from pathlib import Path

import sunglint
from sunglint import serve
from sunglint.cli.history_options import reading
from sunglint.serve._autoscaling import journal
from sunglint.serve._autoscaling.policy import policy_for
from sunglint.serve._autoscaling.series import StepSeries
from sunglint.serve._replay.simulation import Outcome, Request, Setting, simulate
from sunglint.serve._replay.traces import read_csv
from sunglint.serve.config import AutoscalingConfig

START_S, END_S, SPEED = 180, 340, 4
CONFIG = AutoscalingConfig(max_replicas=12)
CONSTRUCTOR_S = 10 / SPEED
TOLERANCE = 0.2


@serve.deployment(
    autoscaling_config=CONFIG,
    ray_actor_options={"num_cpus": 0},
    logging_config={"enable_access_log": False},
)
class Sleeper:
    def __init__(self):
        time.sleep(CONSTRUCTOR_S)

    async def __call__(self, due_at, service_s):
        waited_s = time.time() - due_at
        await asyncio.sleep(service_s)
        return waited_s


async def play(handle, requests, start):
    responses = []
    for request in requests:
        await asyncio.sleep(start + request.arrives_at - time.time())
        responses.append(handle.remote(start + request.arrives_at, request.service_s))
    return [await response for response in responses]


def run_live(requests):
    """What happened, and how long a replica took to start."""
    session = sunglint.init(address="local").address_info["address"]
    serve.start(proxy_location="Disabled")
    handle = serve.run(Sleeper.bind(), route_prefix=None)
    handle.remote(time.time(), 0).result()
    start = time.time()
    waits = asyncio.run(play(handle, requests, start))
    serve.shutdown()
    sizes = StepSeries([start], [CONFIG.min_replicas])
    with reading(session, 60) as history:
        for at, fields in journal.events(history, journal.DECISION, "default"):
            sizes.set(at, fields["to"])
        startup_s = journal.recorded_load(history, "default")["Sleeper"].startup_s
    sunglint.shutdown()
    cost = sizes.area(start, start + max(map(sum, requests)))
    return Outcome(cost, waits, sizes=sizes.points()), startup_s


def figures(outcome, requests):
    service_s = statistics.fmean(each.service_s for each in requests)
    return {
        "replica-seconds": outcome.replica_seconds,
        "largest size": max(size for _, size in outcome.sizes),
        "mean response (s)": statistics.fmean(outcome.waits) + service_s,
        "p99 wait (s)": outcome.wait_percentiles(99)[0],
    }


def main(trace, service):
    requests = [
        Request((each.arrives_at - START_S) / SPEED, each.service_s / SPEED)
        for each in read_csv(Path(trace), service)
        if START_S <= each.arrives_at < END_S
    ]
    if not requests:
        return f"The trace has no request from {START_S} to {END_S} s."
    live, startup_s = run_live(requests)
    replayed = simulate(requests, policy_for(CONFIG), CONFIG.min_replicas, Setting(startup_s))
    print(
        f"Live against the replay, within {TOLERANCE:.0%}: {len(requests)} requests from {START_S} "
        f"to {END_S} s at {SPEED} times their speed, with a start-up of {startup_s:.2f} s"
    )
    agrees, expected = True, figures(replayed, requests)
    for name, value in figures(live, requests).items():
        met = abs(value - expected[name]) <= TOLERANCE * expected[name]
        agrees &= met
        print(
            f"{'met' if met else 'MISSED'}: {name} {value:.2f} live, {expected[name]:.2f} replayed"
        )
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
