"""What a training loop calls, in real workers."""

import json
import os
import resource
import shutil
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from sunglint import train
from sunglint.train import Checkpoint, Result, WorkerGroupError
from sunglint.train.collective import barrier, broadcast_from_rank_zero

pytestmark = pytest.mark.usefixtures("shared_session")
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)

ASYNC, SYNC, NO_UPLOAD = train.CheckpointUploadMode
ONE = {"num_workers": 1}


def rank():
    return train.get_context().get_world_rank()


def saved(parent, **files):
    folder = tempfile.mkdtemp(dir=parent)
    for name, text in files.items():
        Path(folder, name).write_text(text)
    return Checkpoint(folder)


def read(checkpoint):
    return {file.name: file.read_text() for file in Path(checkpoint.path).iterdir()}


def copy_to_run(checkpoint, name):
    target = train.get_context().get_storage().build_checkpoint_path_from_name(name)
    return Checkpoint(shutil.copytree(checkpoint.path, target, dirs_exist_ok=True))


def names(listing):
    return [os.path.basename(each.checkpoint.path) for each in listing]


class Listener(train.UserCallback):
    def __init__(self):
        self.reports = []

    def after_report(self, run_context, metrics, checkpoint):
        self.reports.append((metrics, checkpoint and read(checkpoint)))


def test_the_loop_has_the_main_thread_and_its_ranks_meet_at_every_kind_of_call(fit, tmp_path):
    def loop():
        received = []
        signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
        signal.raise_signal(signal.SIGUSR1)
        (tmp_path / f"before-{rank()}").touch()
        barrier()
        seen = {
            "signals": received,
            "arrived": sorted(path.name for path in tmp_path.glob("before-*")),
            "broadcast": broadcast_from_rank_zero(lambda: 7)() if rank() == 0 else None,
        }
        if rank() == 1:
            seen["broadcast"] = broadcast_from_rank_zero(threading.Lock())()
        seen["preemption"] = train.get_preemption_info()
        train.report(seen, saved(tmp_path, **{f"part{rank()}": "x"}), checkpoint_upload_mode=ASYNC)

    listener = Listener()
    fit(loop, run={"callbacks": [listener]})
    seen = {
        "signals": [signal.SIGUSR1],
        "arrived": ["before-0", "before-1"],
        "broadcast": 7,
        "preemption": None,
    }
    assert listener.reports == [([seen, seen], {"part0": "x", "part1": "x"})]


@embedded_only
def test_async_uploads_hold_no_rank_up_keep_their_order_and_are_waited_for(fit, tmp_path):
    def loop():
        may_upload, sources = threading.Event(), []

        def upload(checkpoint, name):
            may_upload.wait()
            return copy_to_run(checkpoint, name)

        for step in range(4):
            if rank() == step % 2 and step != 2:
                sources.append(saved(tmp_path, step=str(step)))
                train.report({"step": step}, sources[-1], f"c{step}", ASYNC, None, upload)
            else:
                train.report({"step": step}, None, f"c{step}", ASYNC if step == 2 else SYNC)
        early = train.get_all_reported_checkpoints(timeout_s=0.01), train.get_checkpoint()
        barrier()
        may_upload.set()
        listing = train.get_all_reported_checkpoints()
        sources.append(saved(tmp_path, step="4"))
        train.report({"step": 4}, sources[-1], "c4", ASYNC)
        return early, listing, sources

    listener = Listener()
    result = fit(loop, run={"callbacks": [listener]})
    early, listing, sources = result.return_value
    assert early == ([], None)
    assert names(listing) == ["c0", "c1", "c3"]
    assert [(each.metrics["step"], each.status.name) for each in listing] == [
        (step, "COMMITTED") for step in (0, 1, 3)
    ]
    assert [(metrics[0]["step"], files) for metrics, files in listener.reports] == [
        (step, None if step == 2 else {"step": str(step)}) for step in range(5)
    ]
    assert [os.path.exists(each.path) for each in sources] == [False, False]


@embedded_only
def test_a_sync_report_returns_only_when_it_and_all_before_it_would_survive(fit, tmp_path):
    def loop():
        def slowly(checkpoint, name):
            time.sleep(0.05)
            return copy_to_run(checkpoint, name)

        train.report({}, saved(tmp_path, a="1"), "first", ASYNC, None, slowly)
        train.report({}, saved(tmp_path, a="2") if rank() == 0 else None, "second")
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        threading.Event().wait()

    with pytest.raises(WorkerGroupError, match="Rank 1 died"):
        fit(loop)
    kept = Result.from_path(tmp_path / "run").best_checkpoints
    assert [read(checkpoint) for checkpoint, _ in kept] == [{"a": "1"}, {"a": "2"}]


def test_a_background_failure_fails_a_worker_that_never_calls_again(fit, tmp_path, capfd):
    def loop():
        train.report({}, saved(tmp_path), None, ASYNC, None, lambda checkpoint, name: 1 / 0)
        threading.Event().wait()

    with pytest.raises(WorkerGroupError, match="in the background") as info:
        fit(loop)
    assert {type(error) for error in info.value.worker_failures.values()} == {ZeroDivisionError}
    assert Result.from_path(tmp_path / "run").checkpoint is None
    assert "Unhandled" not in capfd.readouterr().err


@embedded_only
@pytest.mark.parametrize("loses", ["a file", "everything"])
def test_a_folder_that_shrinks_under_an_async_upload_is_never_stored(fit, tmp_path, loses):
    def loop():
        may_upload = threading.Event()
        hold = lambda checkpoint, name: may_upload.wait() and copy_to_run(checkpoint, name)  # noqa: E731
        train.report({}, saved(tmp_path, a="1"), "whole", ASYNC, None, hold)
        checkpoint = saved(tmp_path, a="2", b="2")
        train.report({}, checkpoint, "torn", ASYNC)
        if loses == "a file":
            Path(checkpoint.path, "b").unlink()
        else:
            shutil.rmtree(checkpoint.path)
        may_upload.set()

    with pytest.raises(WorkerGroupError, match="files must stay until they are uploaded"):
        fit(loop, scaling=ONE)
    assert read(Result.from_path(tmp_path / "run").checkpoint) == {"a": "1"}


@embedded_only
def test_the_loop_can_store_checkpoints_itself_and_have_its_originals_deleted(fit, tmp_path):
    def loop():
        own = saved(tmp_path, **{f"part{rank()}": "x"})
        if rank() == 1:
            train.report({}, copy_to_run(own, "by/hand"), None, NO_UPLOAD, True)
        else:
            train.report({}, own)
        train.report({}, own, "unused", SYNC, False, lambda each, _: copy_to_run(each, "renamed"))
        was_kept = os.path.exists(own.path)
        shared = broadcast_from_rank_zero(own)
        train.report({}, shared, "shared", delete_local_checkpoint_after_upload=True)
        return was_kept, os.path.exists(shared.path)

    result = fit(loop)
    both = {"part0": "x", "part1": "x"}
    assert [
        (os.path.relpath(c.path, result.path), read(c)) for c, _ in result.best_checkpoints
    ] == [
        ("by/hand", both),
        ("renamed", both),
        ("shared", {"part0": "x"}),
    ]
    assert result.return_value == (True, False)


@embedded_only
@pytest.mark.parametrize(
    ("upload", "expected"),
    [
        (lambda checkpoint, name: name, "must return a Checkpoint"),
        (lambda checkpoint, name: checkpoint, "must be inside the run's folder"),
        (lambda checkpoint, _: copy_to_run(checkpoint, f"r{rank()}"), "'r0', rank 1 in 'r1'"),
        (lambda checkpoint, name: barrier(), r"barrier\(\) was called from within report\(\)"),
    ],
)
def test_an_upload_function_that_goes_astray_is_an_error(fit, tmp_path, upload, expected):
    with pytest.raises(WorkerGroupError, match=expected):
        fit(lambda: train.report({}, saved(tmp_path), checkpoint_upload_fn=upload))


@embedded_only
def test_a_write_that_fails_names_its_path_spares_earlier_checkpoints_and_cannot_be_ignored(
    fit, tmp_path
):
    def loop():
        train.report({}, saved(tmp_path, weights="small"))
        large = saved(tmp_path, weights="x" * 100_000)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        with pytest.raises(OSError, match="too large"):
            train.report({}, large)

    with pytest.raises(WorkerGroupError, match=f"(?s)out of step.*{tmp_path}/run/.*weights"):
        fit(loop, scaling=ONE)
    assert read(Result.from_path(tmp_path / "run").checkpoint) == {"weights": "small"}
    assert not list((tmp_path / "run").glob(".upload*"))


@embedded_only
def test_unequal_reports_are_an_error_with_the_ranks_and_their_counts(fit):
    def loop():
        for _ in range(3 - rank()):
            train.report({})

    expected = r"Rank 0 called report\(\) 3 times, but rank 1 called it 2 times and then returned"
    with pytest.raises(WorkerGroupError, match=f"{expected}.*test_report.py:") as info:
        fit(loop)
    assert info.value.fault == train.Fault("training_code", "mismatched report()", (1,))


@embedded_only
def test_ranks_at_different_calls_are_an_error(fit):
    with pytest.raises(WorkerGroupError, match=r"ank 1 called barrier\(\) at \S*test_report.py"):
        fit(lambda: barrier() if rank() else train.report({}))


@embedded_only
def test_bad_calls_are_refused_and_the_run_goes_on(fit, tmp_path):
    def loop():
        good, context = saved(tmp_path), train.get_context()
        for expected, function, *arguments in (
            ("a dict", train.report, [1]),
            ("a Checkpoint", train.report, {}, "folder"),
            ("does not exist", train.report, {}, Checkpoint(tmp_path / "absent")),
            ("run's own folder", train.report, {}, Checkpoint(tmp_path)),
            ("inside the run's", train.report, {}, None, "../up"),
            ("uses that name", train.report, {}, good, "logs"),
            ("a CheckpointUploadMode", train.report, {}, good, None, "ASYNC"),
            ("inside the run's folder", train.report, {}, good, None, NO_UPLOAD),
            ("must be a bool", train.report, {}, good, None, SYNC, "no"),
            ("must be a function", train.report, {}, good, None, SYNC, None, "fn"),
            ("never be called", train.report, {}, good, None, NO_UPLOAD, None, copy_to_run),
            ("validation", train.report, {}, good, None, SYNC, None, None, True),
            ("consistency_mode", train.get_all_reported_checkpoints, "COMMITTED"),
            ("severity", train.annotate, "text", "fatal"),
            ("pickle", broadcast_from_rank_zero, threading.Lock()),
        ):
            with pytest.raises((TypeError, ValueError, OSError), match=expected):
                function(*arguments)
        with pytest.raises(DeprecationWarning, match="get_trial_dir"):
            context.get_trial_dir()
        if (child := os.fork()) == 0:
            try:
                barrier()
            finally:
                os._exit(7 if "it forked" in str(sys.exc_info()[1]) else 1)
        train.report({"child": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])})

    result = fit(loop, scaling=ONE)
    assert (result.metrics, result.checkpoint) == ({"child": 7}, None)


@embedded_only
def test_a_callback_that_changes_its_metrics_cannot_cost_the_best_checkpoint(fit, tmp_path):
    class Popper(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            metrics[0].pop("score")

    def loop():
        for score in (9, 1, 2):
            train.report({"score": score}, saved(tmp_path))

    run = {"callbacks": [Popper()], "checkpoint_config": train.CheckpointConfig(1, "score")}
    kept = fit(loop, run=run).best_checkpoints
    assert [metrics for _, metrics in kept] == [{"score": 2}, {"score": 9}]


@embedded_only
@pytest.mark.parametrize("level", ["INFO", "WARNING"])
def test_annotations_reach_the_journal_and_at_their_level_the_log(fit, tmp_path, level):
    def loop():
        train.annotate("Epoch done", epoch=3)
        if rank() == 1:
            train.annotate("Loss is high", "warning", rank_zero_only=False)

    fit(loop, run={"logging_config": train.LoggingConfig(level)})
    records = map(json.loads, (tmp_path / "run/journal.jsonl").read_text().splitlines())
    notes = [each for each in records if each["kind"] == "annotation"]
    assert sorted((n["rank"], n["message"], n["severity"], n["fields"]) for n in notes) == [
        (0, "Epoch done", "info", {"epoch": 3}),
        (1, "Loss is high", "warning", {}),
    ]
    logs = [(tmp_path / f"run/logs/attempt-1/rank-{r}.log").read_text() for r in range(2)]
    assert ('INFO Epoch done {"epoch": 3}' in logs[0]) == (level == "INFO")
    assert logs[1].endswith("WARNING Loss is high\n")
