"""What a deployment with 1,000 busy replicas and 100 handles costs Serve's controller.

Every source reports before every tick, which is the worst case: in service the reports of a second
are spread over up to 20 ticks. The clock is simulated, and the work on it is the controller's own.
"""

import random
import statistics

import measure

from sunglint.serve._autoscaling.config import AutoscalingConfig
from sunglint.serve._autoscaling.decision import Observation
from sunglint.serve._autoscaling.load import DeploymentLoad
from sunglint.serve._autoscaling.policy import history_needed_s, policy_for
from sunglint.serve._autoscaling.reports import QUEUED, RUNNING, Load

REPLICAS, HANDLES = 1000, 100
CHANGES_IN_A_REPORT = 6
"""Three requests a second on each replica, each with a start and an end."""
SECONDS = 100

rng = random.Random(0)


def report(source, kind, now):
    times = sorted(now - rng.random() for _ in range(CHANGES_IN_A_REPORT))
    counts = {kind: (times, [rng.randint(0, 5) for _ in times])}
    return Load("app", "d", source, counts, finished=CHANGES_IN_A_REPORT // 2 * (kind == RUNNING))


def take_in(reports, now):
    for each in reports:
        assert load.take(each, each.source, now, 0.0, now)


def tick(now):
    load.now = now
    return policy.decide(Observation(REPLICAS, REPLICAS, 5, 1.0, load), now)


if __name__ == "__main__":
    config = AutoscalingConfig(max_replicas=2 * REPLICAS)
    policy, load = policy_for(config), DeploymentLoad(history_needed_s(config), 0)
    replicas = [f"replica {number}" for number in range(REPLICAS)]
    load.set_replicas(frozenset(replicas), True, 0)
    intakes, ticks = [], []
    for now in range(1, measure.scaled(SECONDS) + 3):
        reports = [report(replica, RUNNING, now) for replica in replicas]
        reports += [report(f"handle {number}", QUEUED, now) for number in range(HANDLES)]
        intakes.append(measure.seconds(take_in, reports, now) / len(reports))
        seconds, decision = measure.timed(tick, now)
        ticks.append(seconds)
    assert decision.replicas > REPLICAS, decision
    measure.report(
        tick_ms=1e3 * statistics.median(ticks),
        slowest_tick_ms=1e3 * max(ticks),
        report_us=1e6 * statistics.median(intakes),
    )
