"""Each hook raises, in each state in which it is called, alone and with a training error.

A plot takes a real run through some states. Its script lists the hooks that each state calls, in
order, and the cases are generated from the scripts. A state is marked "!" from a failure until the
next attempt.
"""

import contextlib
import inspect
import os
import signal
import tempfile
import threading
import time
import traceback

import psutil
import pytest

import sunglint
from sunglint import train
from sunglint.train import Fault, callback
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.util import placement_group_table

KINDS = [
    callback.UserCallback,
    callback.ControllerCallback,
    callback.WorkerGroupCallback,
    callback.ReportCallback,
    callback.WorkerCallback,
    callback.TrainContextCallback,
]
HOOKS = {
    ("user_report" if (kind, name) == (KINDS[0], "after_report") else name): (kind, name)
    for kind in KINDS
    for name, _ in inspect.getmembers(kind, inspect.isfunction)
    if "execution_group" not in name  # Only other hooks call these.
    and name != "after_health_decision"  # There are no health checks.
}
CONTEXTS = {"on_worker_group_start", "on_worker_group_shutdown", *vars(KINDS[-1])}

UPDATE = "after_controller_state_update"
DECISION = "before_controller_execute_failure_decision"
BEFORE_JOIN = (
    f"{UPDATE} before_controller_execute_resize_decision on_controller_start_worker_group "
    "on_worker_group_start before_worker_group_start before_init_train_context"
)
START = (
    f"{BEFORE_JOIN} after_init_train_context after_worker_group_start "
    "after_worker_group_training_start"
)
REPORT = (
    f"{UPDATE} on_report on_checkpoint_sync on_checkpoint_transfer user_report after_report "
    "after_worker_group_poll_status"
)
FAILURE = f"after_exception after_worker_group_poll_status {DECISION}"
STOP = (
    f"{UPDATE} on_worker_group_shutdown before_worker_group_shutdown before_worker_shutdown "
    "after_worker_group_shutdown"
)
ABORT = (
    "before_controller_abort before_worker_group_abort before_worker_shutdown "
    f"after_worker_group_abort {UPDATE}"
)
ATTEMPT = [("SCHEDULING", START), ("RUNNING", REPORT)]
PLOTS = {
    "plain": ATTEMPT,
    "restart": [*ATTEMPT, ("RUNNING!", FAILURE), ("RESTARTING!", STOP), *ATTEMPT],
    "reschedule": [
        ("SCHEDULING", BEFORE_JOIN),
        ("SCHEDULING!", DECISION),
        ("RESCHEDULING!", f"{UPDATE} on_worker_group_shutdown after_worker_group_shutdown"),
        *ATTEMPT,
    ],
    "resize": [*ATTEMPT, ("RESIZING", STOP), *ATTEMPT],
    "preempt": [*ATTEMPT, ("PREEMPTING", REPORT)],
    "abort": ATTEMPT,
}


def script(plot, training_error):
    stages = [("INITIALIZING", "after_controller_start"), *PLOTS[plot]]
    mark = "!" * training_error
    if training_error:
        stages.append((f"{stages[-1][0]}!", FAILURE))
    if plot == "abort":
        stages.append((f"ABORTED{mark}", ABORT))
    else:
        stages.append((f"SHUTTING_DOWN{mark}", f"{STOP} before_controller_shutdown"))
        ending = "ERRORED!" if training_error else "FINISHED"
        stages.append((ending, f"{UPDATE} after_controller_finish"))
    calls = [(state, hook) for state, hooks in stages for hook in hooks.split()]
    if plot == "restart" and not training_error:  # The worker was killed.
        calls.remove(("RESTARTING!", "before_worker_shutdown"))
    return calls


def cases():
    plots = {}
    for plot in PLOTS:
        for training_error in (False, True):
            for state, hook in script(plot, training_error):
                for edge in ("enter", "exit") if hook in CONTEXTS else ("call",):
                    plots.setdefault((state, hook, edge, training_error), plot)
    return [(plot, *case, number % 3 == 0) for number, (case, plot) in enumerate(plots.items())]


class Director(callback.UserCallback, callback.ControllerCallback, callback.WorkerGroupCallback):
    """Makes the plot happen, and keeps the state in a file, where workers can read it too."""

    def __init__(self, plot, cluster, stage):
        self.plot, self.cluster, self.stage = plot, cluster, stage
        self.workers, self.acted = [], False
        self.show("INITIALIZING")

    def show(self, state, failed=False):
        self.state, self.failed = state, failed
        self.stage.with_suffix(".new").write_text(state + "!" * failed)
        self.stage.with_suffix(".new").rename(self.stage)

    def cue(self, plot):
        due = self.plot == plot and not self.acted
        self.acted |= due
        return due

    def after_controller_state_update(self, previous_state, current_state):
        name = current_state.state.name
        self.show(name, self.failed and name != "SCHEDULING")

    def before_controller_abort(self):
        self.show("ABORTED", self.failed)

    def before_init_train_context(self, workers):
        self.workers += [psutil.Process(worker.metadata.pid) for worker in workers]
        if self.cue("reschedule"):
            self.workers[0].kill()

    def before_controller_execute_failure_decision(self, failure_decision):
        self.show(self.state, self.failed or failure_decision.name == "RETRY")

    def after_exception(self, run_context, worker_exceptions):
        self.show(self.state, failed=True)

    def after_report(self, run_context, metrics, checkpoint):
        if self.cue("resize"):
            self.cluster.add_node(num_cpus=2, labels={"zone": "a"})
        if self.cue("preempt"):
            self.cluster.drain_node(self.cluster.zones["a"], deadline_s=600)


class Aborter(callback.ControllerCallback, callback.WorkerGroupCallback):
    """Presses Ctrl-C at the last moment before the shutdown."""

    def after_worker_group_poll_status(self, worker_group_status):
        if worker_group_status.finished and not worker_group_status.errors:
            raise KeyboardInterrupt

    def before_controller_execute_failure_decision(self, failure_decision):
        raise KeyboardInterrupt


def loop(config):
    def report():
        with tempfile.TemporaryDirectory() as folder:
            train.report({}, train.Checkpoint.from_directory(folder))
        train.get_preemption_info()  # Answered once the controller has run the report's hooks.

    plot, is_first = config["plot"], train.get_checkpoint() is None
    train.get_preemption_info()  # Answered once the run is RUNNING.
    report()
    if is_first and plot == "restart":
        if config["training_error"]:
            raise ZeroDivisionError("in the loop")
        os.kill(os.getpid(), signal.SIGKILL)
    if is_first and plot == "resize":
        threading.Event().wait()
    if plot == "preempt":
        while train.get_preemption_info() is None:
            time.sleep(0.005)
        report()
    if config["training_error"]:
        raise ZeroDivisionError("in the loop")


def probe(hook, act, edge="enter", is_async=False):
    """A callback of the class Probe, whose one hook calls `act`."""
    kind, name = HOOKS[hook]

    def call(self, *arguments, **keywords):
        act()

    async def call_async(self, *arguments, **keywords):
        act()

    @contextlib.contextmanager
    def hold(self):
        if edge == "enter":
            act()
        yield
        if edge == "exit":
            act()

    @contextlib.asynccontextmanager
    async def hold_async(self):
        with hold(self):
            yield

    methods = (hold, hold_async) if name in CONTEXTS else (call, call_async)
    return type("Probe", (kind,), {name: methods[is_async]})()


@pytest.fixture
def perform(cluster, tmp_path, eventually):
    """Play a plot, check that nothing is left, and return the last state and what fit() raised."""

    def held():
        groups = [key for key, row in placement_group_table().items() if row["state"] != "REMOVED"]
        threads = [each for each in threading.enumerate() if each.name.startswith("sunglint-train")]
        return {*groups, *threads, *map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))}

    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    def perform(plot, training_error, probes):
        director, before, raised = Director(plot, cluster, tmp_path / "stage"), held(), None
        trainer = DataParallelTrainer(
            loop,
            train_loop_config={"plot": plot, "training_error": training_error},
            scaling_config=train.ScalingConfig(
                num_workers=(1, 2) if plot == "resize" else 1,
                resources_per_worker={"CPU": 2},
                label_selector={"zone": "a"},
                elastic_resize_monitor_interval_s=0,
            ),
            run_config=train.RunConfig(
                "run",
                tmp_path,
                failure_config=train.FailureConfig(max_failures=int(plot == "restart")),
                callbacks=[director, *probes, *[Aborter()] * (plot == "abort")],
            ),
        )
        try:
            trainer.fit()
        except (train.TrainingFailedError, KeyboardInterrupt) as error:
            raised = error
        eventually(lambda: held() == before and all(map(is_gone, director.workers)))
        cpus = sunglint.cluster_resources()["CPU"] - 2 * (plot == "preempt")
        eventually(lambda: sunglint.available_resources().get("CPU", 0) >= cpus)
        assert not list((tmp_path / "run").glob(".upload-*"))
        return train.Result.from_path(tmp_path / "run").timeline[-1], raised

    return perform


def test_the_scripts_cover_every_hook_and_every_state():
    assert {case[2] for case in cases()} == set(HOOKS)
    assert {case[1].rstrip("!") for case in cases()} == {state.name for state in callback.State}


@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
@pytest.mark.parametrize("training_error", [False, True])
@pytest.mark.parametrize("plot", PLOTS)
def test_hooks_are_called_in_the_scripts_order(perform, tmp_path, plot, training_error):
    def recorder(hook):
        def record():
            with open(tmp_path / "calls", "a") as file:
                file.write(f"{(tmp_path / 'stage').read_text()} {hook}\n")

        return probe(hook, record)

    perform(plot, training_error, [recorder(hook) for hook in HOOKS])
    calls = [tuple(line.split()) for line in (tmp_path / "calls").read_text().splitlines()]
    expected = script(plot, training_error)
    assert set(calls) == set(expected)

    def in_the_controller(calls):
        # The status comes once more when the loops have returned.
        own = [call for call in calls if HOOKS[call[1]][0] not in KINDS[-2:]]
        return [call for call, after in zip(own, [*own[1:], None], strict=True) if call != after]

    assert in_the_controller(calls) == in_the_controller(expected)


ON_RAY_TOO = [
    ("RUNNING", "on_report", "enter", False),
    ("SHUTTING_DOWN!", "before_worker_shutdown", "call", True),
    ("ABORTED", "before_worker_group_abort", "call", False),
]


@pytest.mark.parametrize(
    ("engine", "plot", "state", "hook", "edge", "training_error", "is_async"),
    [("embedded", *case) for case in cases()]
    + [pytest.param("ray", *c, marks=pytest.mark.ray) for c in cases() if c[1:5] in ON_RAY_TOO],
    indirect=["engine"],
    scope="session",
)
def test_a_hook_that_raises_is_blamed_unless_something_came_first_and_nothing_leaks(
    perform, tmp_path, caplog, plot, state, hook, edge, training_error, is_async
):
    def fail():
        if (tmp_path / "stage").read_text() == state:
            raise LookupError("from the " + "probe")

    last, raised = perform(plot, training_error, [probe(hook, fail, edge, is_async)])

    culprit = f"Probe.{HOOKS[hook][1]}"
    in_worker = HOOKS[hook][0] in KINDS[-2:]
    shown = caplog.text + "".join(traceback.format_exception(raised))
    assert shown.count('raise LookupError("from the " + "probe")') == 1
    assert culprit in shown
    if plot == "abort":
        assert type(raised) is KeyboardInterrupt
        assert (last.state, last.fault) == ("ABORTED", Fault("abort", "KeyboardInterrupt"))
        return
    if state == "FINISHED":
        assert (last.state, last.fault, raised) == ("FINISHED", None, None)
        return
    assert (last.state, last.fault) == ("ERRORED", raised.fault)
    if not state.endswith("!"):
        assert raised.fault == Fault("callback", culprit, (0,) * in_worker)
        assert type(raised) is (train.WorkerGroupError if in_worker else train.ControllerError)
        return
    assert type(raised) is train.WorkerGroupError
    if plot == "reschedule" or not training_error:
        assert raised.fault == Fault("system", "SIGKILL", (0,))
    else:
        assert raised.fault == Fault("training_code", "ZeroDivisionError", (0,))
        assert shown.count('raise ZeroDivisionError("in the loop")') == 1
    assert (culprit in "".join(getattr(raised, "__notes__", ()))) == (state != "ERRORED!")
