"""Train's metrics: their types, the arithmetic of goodput, and what a real endpoint shows."""

import os
import signal
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import sunglint
from sunglint import train
from sunglint.metrics.definitions import train as definitions
from sunglint.train._faults import Fault, FaultKind
from sunglint.train._scaling.preemption import PreemptionError, PreemptionInfo
from sunglint.train._telemetry.instruments import EnumGauge, Level, Tally, Timer
from sunglint.train._telemetry.measuring import restart_cause
from sunglint.train._telemetry.progress import Progress
from sunglint.train.callback import InitializingState, ResizingState, RestartingState, State
from sunglint.util.state import list_events

RUN = {"ray_train_run_name": "run", "ray_train_run_id": "1"}
STATE, RANK = "ray_train_controller_state", "ray_train_worker_world_rank"
RAYS_TOTALS = {
    "ray_train_worker_group_start_total_time_s": set(),
    "ray_train_worker_group_shutdown_total_time_s": set(),
    "ray_train_report_total_blocked_time_s": {RANK, "ray_train_worker_actor_id"},
    "ray_train_checkpoint_sync_total_time_s": {RANK, "ray_train_worker_actor_id"},
    "ray_train_checkpoint_transfer_total_time_s": {RANK, "ray_train_worker_actor_id"},
}


def test_the_manual_names_every_metric():
    manual = (Path(__file__).parents[2] / "docs" / "train.md").read_text()
    assert [each.name for each in definitions.ALL if f"`{each.exported_name}`" not in manual] == []


def test_an_enum_gauge_is_one_for_its_current_member_only():
    gauge = EnumGauge(definitions.CONTROLLER_STATE, RUN, STATE, State)
    gauge.set(State.SCHEDULING)
    gauge.set(State.RUNNING)
    assert {each: gauge.get_value(each) for each in State} == {
        each: each is State.RUNNING for each in State
    }
    gauge.reset()
    assert not any(map(gauge.get_value, State))


def test_a_timer_adds_up_blocks_that_return_and_blocks_that_raise():
    timer = Timer(definitions.GROUP_START_TIME, RUN, clock=iter([10, 12, 20, 25]).__next__)
    with timer.timing():
        pass
    with pytest.raises(KeyError), timer.timing():
        raise KeyError
    assert timer.get_value() == 7
    timer.reset()
    assert timer.get_value() == 0


def test_a_tally_keeps_a_total_for_each_label():
    tally = Tally(definitions.STEP_TIME, RUN, RANK)
    for seconds, rank in [(1, "0"), (0, "1"), (2, "0")]:
        tally.add(seconds, rank)
    assert (tally.get_value("0"), tally.get_value("1")) == (3, 0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Timer(definitions.REPORT_TIME, RUN), "takes the tags .*world_rank"),
        (lambda: Level(definitions.GOODPUT, RUN | {"zone": "a"}), "not .*zone"),
        (lambda: EnumGauge(definitions.CONTROLLER_STATE, RUN, "state", State), "not .*'state'"),
        (lambda: Tally(definitions.GOODPUT, RUN), "is a gauge, not a Counter"),
    ],
)
def test_a_metric_that_differs_from_its_definition_is_refused_when_made(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_restart_is_put_down_to_what_ended_the_attempt():
    fault = Fault(FaultKind.SYSTEM, "node loss")
    preempted = PreemptionError(PreemptionInfo(None, {"node": [1]}))
    stays = [
        InitializingState(),
        RestartingState(fault=fault),
        RestartingState(fault=fault, training_failed_error=preempted),
        ResizingState(),
    ]
    assert list(map(restart_cause, stays)) == [None, "system", "preemption", "resize"]


@pytest.mark.parametrize(
    ("ending", "productive_s", "lost_s"), [(State.FINISHED, 10, 5), (State.ERRORED, 4, 11)]
)
def test_work_after_the_last_checkpoint_counts_unless_its_attempt_fails(
    ending, productive_s, lost_s
):
    progress = Progress(100)
    progress.enter(State.SCHEDULING, 100)
    progress.enter(State.RUNNING, 102)
    progress.step({0: 4, 1: 1}, 107)  # With a second in report().
    progress.save()
    progress.step({0: 2, 1: 3}, 110)
    assert progress.goodput(110) == 0.7
    assert progress.enter(State.RESTARTING, 112)
    assert progress.take_summary(112) == {
        "goodput": 4 / 12,
        "productive_s": 4,
        "lost_s": 5,
        "elapsed_s": 12,
        "steps": 2,
        "step_s": {"0": 3, "1": 2},
        "longest_step_s": {"0": 4, "1": 3},
    }
    progress.enter(State.SCHEDULING, 112)
    progress.enter(State.RUNNING, 113)
    progress.enter(State.PREEMPTING, 115)
    assert not progress.enter(State.SHUTTING_DOWN, 119)
    assert progress.enter(ending, 120)
    assert progress.take_summary(120) == {
        "goodput": productive_s / 20,
        "productive_s": productive_s,
        "lost_s": lost_s,
        "elapsed_s": 20,
        "steps": 0,
        "step_s": {},
        "longest_step_s": {},
    }


@pytest.mark.parametrize(("age_s", "window_s"), [(5, 1), (990, 10), (86_400, 60)])
def test_summaries_thin_out_as_a_run_grows_old(age_s, window_s):
    progress = Progress(0)
    progress.take_summary(age_s)
    assert not progress.is_summary_due(age_s + 0.9 * window_s)
    assert progress.is_summary_due(age_s + window_s)


def loop_with_a_death_and_a_slow_rank():
    rank, is_first_attempt = train.get_context().get_world_rank(), not train.get_checkpoint()
    for step in range(2):
        if is_first_attempt and (step, rank) == (1, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.05 * rank)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"rank-{rank}").touch()
            train.report({"hold": step == 1}, train.Checkpoint.from_directory(folder))


class Hold(train.UserCallback):
    """Keeps the run in RUNNING at its last report."""

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()

    def after_report(self, run_context, metrics, checkpoint):
        self.run_id = run_context.run_id
        if metrics[0]["hold"]:
            self.reached.set()
            assert self.released.wait(100)


class Scraper:
    def __init__(self):
        self._url = sunglint.init(ignore_reinit_error=True).metrics_url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def samples(self):
        with self._opener.open(self._url, timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
            return [s for each in families for s in each.samples if s.name.startswith("ray_train_")]

    def by(self, name, *keys):
        """A metric's values by the given tags."""
        return {
            " ".join(each.labels[key] for key in keys): each.value
            for each in self.samples()
            if each.name == name
        }


def test_an_endpoint_follows_a_run_through_a_death(start, engine, fit, eventually, request):
    on_ray = engine == "ray"
    place = {"address": request.getfixturevalue("ray_address"), "num_cpus": None} if on_ray else {}
    start(engine=engine, metrics_export_port=0, **place)
    scraper, hold = Scraper(), Hold()

    def watch():
        try:
            assert hold.reached.wait(100)
            eventually(lambda: scraper.by("ray_train_steps_total", RANK) == {"0": 3, "1": 3})
            running = {each.name: each is State.RUNNING for each in State}
            eventually(lambda: scraper.by(STATE, STATE) == running)
            for name, tags in RAYS_TOTALS.items():
                series = 2 if tags else 1  # The first attempt's workers have taken theirs along.
                eventually(
                    lambda name=name, tags=tags, series=series: (
                        [value > 0 for value in scraper.by(name, *tags).values()] == [True] * series
                    )
                )
            return scraper.samples()
        finally:
            hold.released.set()

    with ThreadPoolExecutor() as pool:
        watching = pool.submit(watch)
        try:
            fit(loop_with_a_death_and_a_slow_rank, max_failures=1, run={"callbacks": [hold]})
        finally:
            hold.reached.set()
        live = watching.result()

    tags = {each.name: set(each.labels) - {"SessionName", "WorkerId"} for each in live}
    assert tags == {each.exported_name: set(each.tag_keys) for each in definitions.ALL}
    assert all(tags[name] == {*RUN, *more} for name, more in RAYS_TOTALS.items())
    assert {tuple(each.labels[key] for key in RUN) for each in live} == {("run", hold.run_id)}

    transitions = {
        "INITIALIZING SCHEDULING": 1,
        "SCHEDULING RUNNING": 2,
        "RUNNING RESTARTING": 1,
        "RESTARTING SCHEDULING": 1,
        "RUNNING SHUTTING_DOWN": 1,
        "SHUTTING_DOWN FINISHED": 1,
    }
    edge = ("ray_train_previous_controller_state", STATE)
    eventually(lambda: scraper.by("ray_train_controller_transitions_total", *edge) == transitions)
    eventually(
        lambda: not any(s.value for s in scraper.samples() if s.name in (STATE, *RAYS_TOTALS))
    )
    assert scraper.by("ray_train_restarts_total", "ray_train_restart_cause") == {"system": 1}
    step_s = scraper.by("ray_train_step_seconds_total", RANK)
    assert step_s["1"] >= 0.15
    state_s = scraper.by("ray_train_controller_state_seconds_total", STATE)
    assert state_s.keys() == {each.split()[0] for each in transitions}

    events = list_events(filters=[("kind", "=", "train.progress"), ("subject", "=", hold.run_id)])
    summaries = [each.fields for each in sorted(events, key=lambda each: each.sequence)]
    for rank, seconds in step_s.items():
        recorded = sum(each["steps"] * each["step_s"].get(rank, 0) for each in summaries)
        assert recorded == pytest.approx(seconds)
    last = summaries[-1]
    assert 0.15 <= last["productive_s"] < last["elapsed_s"] - last["lost_s"] < last["elapsed_s"]
    eventually(lambda: scraper.by("ray_train_goodput_ratio") == {"": last["goodput"]})


@pytest.mark.parametrize(
    ("error", "raised", "ending"),
    [
        (ValueError, train.WorkerGroupError, "ERRORED"),
        (KeyboardInterrupt, KeyboardInterrupt, "ABORTED"),
    ],
)
def test_rays_gauges_are_zeroed_after_a_bad_end_in_a_process_that_lives_on(
    start, fit, eventually, error, raised, ending
):
    start(metrics_export_port=0)
    scraper = Scraper()

    def loop():
        train.report({})
        eventually(lambda: any(scraper.by("ray_train_report_total_blocked_time_s").values()))
        raise error

    with pytest.raises(raised):
        fit(loop, scaling={"num_workers": 0})
    eventually(lambda: ending in scraper.by("ray_train_controller_transitions_total", STATE))
    eventually(lambda: scraper.by("ray_train_goodput_ratio") == {"": 0})
    eventually(
        lambda: {s.value for s in scraper.samples() if s.name in (STATE, *RAYS_TOTALS)} == {0}
    )
