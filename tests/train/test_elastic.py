"""Runs whose nodes come and go. Each worker fills one of the cluster's nodes."""

import logging
import os
import tempfile
import threading
import time

import psutil
import pytest

import sunglint
from sunglint import train
from sunglint.train.callback import ControllerCallback, WorkerGroupCallback
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.util import placement_group, placement_group_table, remove_placement_group

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
"""For what does not depend on the engine, since each node and attempt takes seconds on Ray."""

WHOLE_NODE = {"CPU": 2}
A_THEN_B = [{"zone": "a"}, {"zone": "b"}]


class Script(train.UserCallback, ControllerCallback):
    """Takes its next step at each report, and notes the size of each group."""

    def __init__(self, *steps):
        self.steps, self.sizes, self.reports = list(steps), [], []

    def before_controller_execute_resize_decision(self, resize_decision):
        self.sizes.append(resize_decision.num_workers)

    def after_report(self, run_context, metrics, checkpoint):
        self.reports.append(metrics)
        if self.steps:
            self.steps.pop(0)()


@pytest.fixture
def run(tmp_path, eventually):
    def groups():
        return {key for key, row in placement_group_table().items() if row["state"] != "REMOVED"}

    def run(loop, script, num_workers, failures=None, **scaling):
        defaults = {"resources_per_worker": WHOLE_NODE, "elastic_resize_monitor_interval_s": 0}
        before = groups()
        try:
            return DataParallelTrainer(
                loop,
                scaling_config=train.ScalingConfig(num_workers=num_workers, **defaults | scaling),
                run_config=train.RunConfig(
                    "run",
                    tmp_path,
                    failure_config=train.FailureConfig(**failures or {}),
                    callbacks=[script],
                ),
            ).fit()
        finally:
            eventually(lambda: groups() <= before)

    return run


def saved():
    checkpoint = train.get_checkpoint()
    return checkpoint.get_metadata()["saved"] if checkpoint else []


def save(value):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = train.Checkpoint.from_directory(folder)
        checkpoint.set_metadata({"saved": value})
        train.report({"saved": value}, checkpoint if rank() == 0 else None)


def rank():
    return train.get_context().get_world_rank()


def through_attempts(count):
    """A loop that saves the size of each attempt, and hangs in all but the last."""

    def loop():
        sizes = [*saved(), train.get_context().get_world_size()]
        save(sizes)
        return sizes if len(sizes) == count else threading.Event().wait()

    return loop


def states(result):
    """The timeline's entries other than the ordinary ones."""
    ordinary = ("INITIALIZING", "SCHEDULING", "RUNNING", "SHUTTING_DOWN", "FINISHED")
    return [entry.state for entry in result.timeline if entry.state not in ordinary]


def await_notice():
    while (info := train.get_preemption_info()) is None:
        time.sleep(0.01)
    return info


def on_warning(monkeypatch, text, action):
    def act_once(record):
        if text in record.getMessage() and actions:
            actions.pop()()
        return True

    actions = [action]
    monkeypatch.setattr("sunglint.train._scaling.reservation.FIRST_WARNING_S", 0.05)
    monkeypatch.setattr(logging.getLogger("sunglint.train"), "filters", [act_once])


def test_an_elastic_run_shrinks_with_a_lost_node_and_grows_with_a_new_one_at_no_cost(cluster, run):
    script = Script(lambda: cluster.remove_node(cluster.zones["b"]), cluster.restore_zones)
    result = run(through_attempts(3), script, (1, 3))
    assert result.return_value == script.sizes == [2, 1, 2]
    assert states(result) == ["RESTARTING", "RESIZING"]
    lost, grown = (entry.reason for entry in result.timeline if entry.state in states(result))
    assert "was lost" in lost
    assert "from 1 to 2 workers" in grown


@embedded_only
def test_an_elastic_run_grows_when_other_work_lets_go(cluster, run):
    other = placement_group([WHOLE_NODE])
    assert other.wait()
    script = Script(lambda: remove_placement_group(other))
    assert run(through_attempts(2), script, (1, 2)).return_value == [1, 2]


@embedded_only
def test_a_group_is_not_resized_before_its_interval_has_passed(cluster, run):
    script = Script(lambda: cluster.add_node(num_cpus=2))
    result = run(through_attempts(2), script, (1, 3), elastic_resize_monitor_interval_s=0.5)
    first = {entry.state: entry.at for entry in reversed(result.timeline)}
    assert (result.return_value, states(result)) == ([2, 3], ["RESIZING"])
    assert first["RESIZING"] - first["SCHEDULING"] >= 0.5


@embedded_only
def test_below_its_least_size_a_run_says_why_it_waits_and_then_takes_all_that_fits(
    cluster, run, monkeypatch
):
    why = "2 workers need 4 CPUs; the session has 2 CPUs, with 2 CPUs free"
    on_warning(monkeypatch, why, lambda: cluster.add_node(num_cpus=4))
    script = Script(lambda: cluster.remove_node(cluster.zones["b"]))
    assert run(through_attempts(2), script, (2, 4)).return_value == [2, 3]


@embedded_only
def test_resources_that_only_looked_free_do_not_hold_a_run_up(cluster, run, monkeypatch):
    other = placement_group([WHOLE_NODE])
    assert other.wait()
    monkeypatch.setattr("sunglint.train._scaling.scaler._GRANT_S", 0.05)
    monkeypatch.setattr("sunglint.train._scaling.policy.ScalingPolicy.room", lambda *_: 3)
    slow = {"elastic_resize_monitor_interval_s": 600}
    try:
        assert run(through_attempts(1), Script(), (1, 3), **slow).return_value == [1]
    finally:
        remove_placement_group(other)


@embedded_only
@pytest.mark.parametrize("event", ["remove_node", "drain_node"])
def test_a_node_that_goes_while_the_workers_start_is_not_waited_for(cluster, run, event):
    class Saboteur(Script, WorkerGroupCallback):
        def before_worker_group_start(self, worker_group_context):
            if worker_group_context.num_workers == 2:
                getattr(cluster, event)(cluster.zones["b"])

    result = run(through_attempts(1), Saboteur(), (1, 2))
    assert (result.return_value, states(result)) == ([1], ["RESCHEDULING"])


@embedded_only
@pytest.mark.parametrize("is_lost", [True, False])
def test_a_peers_error_is_judged_once_a_silent_ranks_fate_is_known(
    cluster, run, monkeypatch, eventually, tmp_path, is_lost
):
    def loop():
        if train.get_context().get_world_size() == 1:
            return "alone"
        train.report({"pid": os.getpid()})
        while rank() == 1 or not frozen.exists():
            time.sleep(0.01)
        raise ConnectionError("The peer is gone.")

    def freeze_rank_one():
        process = psutil.Process(script.reports[0][1]["pid"])
        process.suspend()
        eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        frozen.touch()

    def settle():
        if is_lost:
            cluster.remove_node(cluster.zones["b"])
        else:
            psutil.Process(script.reports[0][1]["pid"]).resume()

    frozen, script = tmp_path / "frozen", Script(freeze_rank_one)
    monkeypatch.setattr("sunglint.train._group.actor_group._ROLL_CALL_S", 0.05)
    on_warning(monkeypatch, "There is no answer from rank", settle)
    if is_lost:
        assert run(loop, script, (1, 2), label_selector=A_THEN_B).return_value == "alone"
    else:
        with pytest.raises(train.WorkerGroupError, match="The peer is gone"):
            run(loop, script, (1, 2), label_selector=A_THEN_B)


@embedded_only
@pytest.mark.parametrize("num_workers", [2, (1, 2)])
def test_a_worker_that_dies_on_a_live_node_is_charged_to_max_failures(cluster, run, num_workers):
    with pytest.raises(train.WorkerGroupError, match="died"):
        run(lambda: os._exit(1), Script(), num_workers)


@embedded_only
def test_a_fixed_run_that_loses_a_node_without_notice_is_charged_to_max_failures(cluster, run):
    script = Script(lambda: cluster.remove_node(cluster.zones["b"]))
    with pytest.raises(train.WorkerGroupError) as caught:
        run(through_attempts(2), script, 2)
    assert (caught.value.fault.kind, caught.value.fault.detail) == ("system", "node loss")


@pytest.mark.parametrize("num_workers", [6, (6, 8)])
def test_too_many_workers_for_one_machine_is_an_error_with_both_numbers(
    shared_session, run, num_workers
):
    with pytest.raises(
        train.ControllerError, match="6 workers need 6 CPUs; the session has 4 CPUs"
    ):
        run(lambda: None, Script(), num_workers, resources_per_worker=None)


@embedded_only
def test_on_one_machine_an_elastic_run_takes_what_there_is(shared_session, run):
    assert run(through_attempts(1), Script(), (1, 8)).return_value == [2]


@embedded_only
def test_a_callbacks_selector_sizes_an_elastic_group(cluster, run):
    class InZoneB(Script):
        def on_controller_start_worker_group(self, *, scaling_config, num_workers):
            return {"zone": "b"}

    def loop():
        return train.get_context().get_world_size(), sunglint.get_runtime_context().get_node_id()

    assert run(loop, InZoneB(), (1, 2)).return_value == (1, cluster.zones["b"])


def checkpoint_on_notice():
    if saved():
        return saved(), train.get_context().get_world_size(), train.get_preemption_info()
    train.report({})
    info = await_notice()
    save([info.deadline_ms, info.preempted_node_to_ranks])
    return threading.Event().wait()


def test_a_notice_lets_the_loop_save_and_the_run_resumes_from_there_at_no_cost(cluster, run):
    doomed, before = cluster.zones["b"], time.time()
    script = Script(lambda: cluster.drain_node(doomed, 600), lambda: cluster.remove_node(doomed))
    result = run(checkpoint_on_notice, script, (1, 2), label_selector=A_THEN_B)
    (deadline_ms, ranks), size, later_notice = result.return_value
    assert (ranks, size, later_notice) == ({doomed: [1]}, 1, None)
    assert before + 599 < deadline_ms / 1000 < time.time() + 601
    assert script.reports[1][0] == script.reports[1][1]
    assert states(result) == ["PREEMPTING", "RESTARTING"]


@embedded_only
def test_preemptions_have_a_budget_of_their_own(cluster, run):
    doomed = cluster.zones["b"]
    script = Script(lambda: cluster.drain_node(doomed, 0.05))
    budgets = {"max_failures": -1, "max_preemption_failures": 0}
    with pytest.raises(train.PreemptionError, match="with rank 1, was preempted") as caught:
        run(through_attempts(2), script, 2, budgets, label_selector=A_THEN_B)
    assert caught.value.preemption_info.preempted_node_to_ranks == {doomed: [1]}
    assert (caught.value.fault.kind, caught.value.fault.detail) == ("system", "preemption")


@embedded_only
def test_a_loop_that_ends_during_a_preemption_ends_the_run_in_its_own_way(cluster, run):
    def loop():
        train.report({})
        return await_notice().preempted_ranks

    def drain():
        return Script(lambda: cluster.drain_node(cluster.zones["b"], 600))

    result = run(loop, drain(), 2, label_selector=A_THEN_B)
    assert (result.return_value, states(result)) == ([1], ["PREEMPTING"])
    cluster.restore_zones()
    with pytest.raises(train.WorkerGroupError, match="ZeroDivisionError"):
        run(lambda: loop() and 1 / 0, drain(), 2, label_selector=A_THEN_B)


@embedded_only
def test_relaxed_survivors_commit_a_checkpoint_without_the_preempted_rank(cluster, run):
    doomed = cluster.zones["b"]

    def loop():
        if saved():
            return saved()
        train.report({})
        await_notice()
        train.report({})
        return save("by rank 0 alone") if rank() == 0 else threading.Event().wait()

    script = Script(lambda: cluster.drain_node(doomed, 600), lambda: cluster.remove_node(doomed))
    relaxed = {"relax_collectives_on_preemption": True}
    result = run(loop, script, (1, 2), relaxed, label_selector=A_THEN_B)
    assert (result.return_value, script.sizes) == ("by rank 0 alone", [2, 1])


@embedded_only
@pytest.mark.parametrize("relax", [False, True])
def test_survivors_are_stopped_when_the_grace_after_the_deadline_is_over(cluster, run, relax):
    script = Script(lambda: cluster.drain_node(cluster.zones["b"], 0.2))
    failures = {
        "max_preemption_failures": 0,
        "preemption_grace_s": 0.5,
        "relax_collectives_on_preemption": relax,
    }
    with pytest.raises(train.PreemptionError) as caught:
        run(through_attempts(2), script, 2, failures, label_selector=A_THEN_B)
    assert time.time() >= caught.value.preemption_info.deadline_ms / 1000 + 0.49
    assert caught.value.drain_timed_out
