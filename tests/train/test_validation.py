"""Checkpoints that are validated as remote work, while training goes on."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import pytest

import sunglint
from sunglint import train
from sunglint.train import (
    Checkpoint,
    CheckpointConfig,
    Result,
    ValidationConfig,
    ValidationTaskConfig,
)
from sunglint.train._validation import schedule, validator
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from sunglint.util.state import list_events

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)

ONE = {"num_workers": 1}
COMMITTED = train.CheckpointConsistencyMode.COMMITTED


def save(name, validation=True, metrics=None, text="", **arguments):
    """Report a checkpoint of this name, from rank 0."""
    if train.get_context().get_world_rank():
        return train.report({})
    folder = tempfile.mkdtemp()
    Path(folder, "state").write_text(text)
    arguments = {"delete_local_checkpoint_after_upload": True, **arguments}
    return train.report(metrics or {}, Checkpoint(folder), name, validation=validation, **arguments)


def asking(timeout_s=None, **fn_kwargs):
    return ValidationTaskConfig(fn_kwargs, timeout_s)


def listing(*arguments, **keywords):
    return [
        (Path(each.checkpoint.path).name, each.status.name, each.metrics)
        for each in train.get_all_reported_checkpoints(*arguments, **keywords)
    ]


def kept(result):
    return [
        (Path(checkpoint.path).name, metrics) for checkpoint, metrics in result.best_checkpoints
    ]


def wait_for(path):
    while not os.path.lexists(path):
        time.sleep(0.01)


def read_score(checkpoint):
    with checkpoint.as_directory() as folder:
        return {"score": int(Path(folder, "state").read_text())}


def zone():
    return sunglint.get_runtime_context().get_node_labels().get("zone")


def show(folder, *options):
    command = [sys.executable, "-m", "sunglint", "train", "show", folder, *options]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@embedded_only
def test_results_rerank_checkpoints_and_none_is_pruned_before_its_turn(
    shared_session, fit, tmp_path
):
    def measure(checkpoint, scale, offset):
        wait_for(tmp_path / "go")
        return {"score": read_score(checkpoint)["score"] * scale + offset}

    def loop():
        for step, score in enumerate([5, 9, 1, 2]):
            mode = train.CheckpointUploadMode("ASYNC" if step % 2 else "SYNC")
            # Training ranks them the other way round.
            guess = {"step": step, "score": 1000 - score}
            save(f"c{step}", asking(offset=1), guess, str(score), checkpoint_upload_mode=mode)
        if train.get_context().get_world_rank():
            return None
        before = listing(COMMITTED)
        assert listing(timeout_s=0.05) == before
        (tmp_path / "go").touch()
        return sorted(each[:2] for each in before), listing()

    result = fit(
        loop,
        run={"checkpoint_config": CheckpointConfig(2, "score")},
        validation_config=ValidationConfig(measure, asking(scale=10, offset=0)),
    )
    before, after = result.return_value
    assert before == [(f"c{step}", "PENDING_VALIDATION") for step in range(4)]
    best = [
        ("c3", {"step": 3, "score": 21}),
        ("c0", {"step": 0, "score": 51}),
        ("c1", {"step": 1, "score": 91}),
    ]
    assert after == [(name, "VALIDATED", metrics) for name, metrics in best]
    assert kept(result) == kept(Result.from_path(result.path)) == best
    assert result.metrics == {"step": 3, "score": 21}
    assert sorted(each.name for each in Path(result.path).glob("c?")) == ["c0", "c1", "c3"]


@embedded_only
def test_one_that_fails_in_any_way_is_marked_and_training_goes_on(shared_session, fit):
    def measure(checkpoint, how):
        match how:
            case "raises":
                raise KeyError("no labels")
            case "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            case "sticks":
                ctypes.PyDLL(None).sleep(600)  # It holds the GIL.
            case "nonsense":
                return 0.5
        return {"fine": True}

    ways = ["raises", "dies", "sticks", "nonsense", "works"]

    def loop():
        for how in ways:
            save(how, asking(1 if how == "sticks" else None, how=how))
        return [(each.status.name, each.reason) for each in train.get_all_reported_checkpoints()]

    config = ValidationConfig(measure, ray_remote_kwargs={"max_retries": 0})
    result = fit(loop, scaling=ONE, validation_config=config)
    statuses, reasons = map(list, zip(*result.return_value, strict=True))
    failed = "VALIDATION_FAILED"
    assert statuses == [failed, failed, "VALIDATION_TIMEOUT", failed, "VALIDATED"]
    assert reasons.pop(1).startswith("WorkerCrashedError")
    assert reasons == [
        "KeyError: 'no labels'",
        "It did not finish within timeout_s=1.",
        "TypeError: The validation function must return a dict of metrics, not float.",
        None,
    ]

    story = json.loads(show(result.path, "--format", "json"))["validations"]
    assert [(each["checkpoint"], each["status"]) for each in story] == [
        *zip(ways, statuses, strict=True)
    ]
    assert 'raise KeyError("no labels")' in show(result.path)
    events = list_events(filters=[("kind", "=", "train.validation")], limit=None)
    ends = {(each.fields["checkpoint"], each.fields["status"]) for each in events}
    assert ends >= {*zip(ways, statuses, strict=True)}


def test_all_that_a_validation_starts_stays_on_its_subcluster_and_a_stuck_one_is_ended(
    cluster, fit, tmp_path
):
    def measure(checkpoint, sticks=False):
        if sticks:
            ctypes.PyDLL(None).sleep(600)
        nested = DataParallelTrainer(
            zone,
            scaling_config=train.ScalingConfig(num_workers=2),
            run_config=train.RunConfig("nested", tmp_path),
        )
        rows = sunglint.data.range(4).map(lambda row: {"zone": zone()}).take_all()
        return {
            "itself": zone(),
            "task": sunglint.get(sunglint.remote(zone).remote()),
            "dataset": sorted({row["zone"] for row in rows}),
            "trainer": nested.fit().return_value,
        }

    def loop():
        save("sticks", asking(0.5, sticks=True))
        save("c", metrics={"worker": zone()})
        return [status for _, status, _ in listing()]

    result = fit(
        loop,
        scaling={"num_workers": 1, "label_selector": {"zone": "a"}},
        validation_config=ValidationConfig(measure, None, {"label_selector": {"zone": "b"}}),
    )
    everywhere = {"itself": "b", "task": "b", "dataset": ["b"], "trainer": "b"}
    assert result.metrics == {"worker": "a", **everywhere}
    assert kept(result) == kept(Result.from_path(result.path))
    assert result.return_value == ["VALIDATION_TIMEOUT", "VALIDATED"]


@embedded_only
def test_it_fails_if_no_node_matches_a_task_that_it_starts(cluster, fit, monkeypatch):
    monkeypatch.setattr(validator, "PATIENCE_S", 0.0)
    monkeypatch.setattr(schedule, "FIRST_WARNING_S", 0.1)

    def measure(checkpoint):
        sunglint.get(sunglint.remote(label_selector={"disk": "ssd"})(zone).remote())

    def loop():
        save("c")
        return train.get_all_reported_checkpoints()[0].reason

    config = ValidationConfig(measure, None, {"label_selector": {"zone": "b"}})
    assert fit(loop, scaling=ONE, validation_config=config).return_value == (
        "Work that it started needs 1 CPU with the labels {'disk': 'ssd', 'zone': 'b'}, "
        "which no node has. The nodes' labels are: zone='a', 'b'."
    )


@embedded_only
@pytest.mark.parametrize("is_pinned", [False, True])
def test_it_borrows_on_a_node_of_the_workers(cluster, fit, is_pinned):
    def loop():
        save("c")
        return listing()

    pin = NodeAffinitySchedulingStrategy(cluster.zones["a"], soft=False)
    options = {"scheduling_strategy": pin} if is_pinned else {}
    config = ValidationConfig(lambda checkpoint: {"has_zone": bool(zone())}, None, options)
    # They fill the node that it is pinned to, or else all but the head, which has no zone.
    scaling = {"label_selector": {"zone": "a"}, **ONE} if is_pinned else {}
    result = fit(
        loop, scaling={"resources_per_worker": {"CPU": 2}, **scaling}, validation_config=config
    )
    assert result.return_value == [("c", "VALIDATED", {"has_zone": True})]


@embedded_only
def test_it_borrows_the_workers_cpus_and_is_given_up_if_it_would_deadlock(
    shared_session, fit, tmp_path, monkeypatch
):
    monkeypatch.setattr(validator, "PATIENCE_S", 0.0)
    monkeypatch.setattr(schedule, "FIRST_WARNING_S", 0.2)

    def measure(checkpoint, uses):
        if uses == "dataset":
            return {"sum": sunglint.data.range(5).map(lambda row: row).sum("id")}
        if uses == "trainer":
            DataParallelTrainer(zone, run_config=train.RunConfig("nested", tmp_path)).fit()
        return {"zone": sunglint.get(sunglint.remote(zone).remote())}

    def loop():
        ends = []
        for uses in ("dataset", "task", "trainer"):
            save(uses, asking(uses=uses))
            last = train.get_all_reported_checkpoints()[-1]
            ends.append((last.status.name, last.metrics, last.reason))
        save("unawaited", asking(uses="task"))
        return ends

    every_cpu = {"num_workers": 1, "resources_per_worker": {"CPU": 4}}
    result = fit(loop, scaling=every_cpu, validation_config=ValidationConfig(measure))
    reason = (
        "Work that it started needs 1 CPU, which the training workers hold until they stop. "
        "Rank 0, in get_all_reported_checkpoints(), was waiting for it, so they never would."
    )
    starved = ("VALIDATION_FAILED", {}, reason)
    assert result.return_value == [("VALIDATED", {"sum": 10}, None), starved, starved]
    assert result.metrics == {"zone": "a"}


@embedded_only
def test_a_selector_that_matches_no_node_says_which_labels_exist(cluster, fit, monkeypatch, caplog):
    monkeypatch.setattr(validator, "PATIENCE_S", 0.2)
    config = ValidationConfig(read_score, None, {"label_selector": {"zone": "c"}})
    result = fit(lambda: save("c"), scaling=ONE, validation_config=config)
    reason = (
        "It needs 1 CPU with the labels {'zone': 'c'}, which no node has. "
        "The nodes' labels are: zone='a', 'b'."
    )
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == [
        f"The validation of c is waiting. {reason}",
        f"The validation of c failed, and the run goes on. {reason}",
    ]
    assert kept(result) == [("c", {})]


@embedded_only
def test_a_validation_outlasts_a_restart_and_fit_waits_for_it(
    shared_session, fit, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(schedule, "FIRST_WARNING_S", 0.05)

    def measure(checkpoint):
        (tmp_path / "begun").touch(exist_ok=False)
        wait_for(tmp_path / "warned")
        return {"score": 1}

    def loop():
        if train.get_checkpoint() is None:
            save("c")
            wait_for(tmp_path / "begun")
            os._exit(1)

    def release_on_warning(record):
        if record.getMessage().startswith("fit() has waited"):
            (tmp_path / "warned").write_text(record.getMessage())
        return True

    monkeypatch.setattr(caplog.handler, "filters", [release_on_warning])
    result = fit(loop, scaling=ONE, max_failures=1, validation_config=ValidationConfig(measure))
    assert result.metrics == {"score": 1}
    assert (tmp_path / "warned").read_text().endswith("s for the validation of c.")


DRIVER = """
import ctypes, os, signal, sys, tempfile, sunglint
from sunglint import train
from sunglint.train.data_parallel_trainer import DataParallelTrainer

address, storage = sys.argv[1:]
sunglint.init(address)
signal.signal(signal.SIGTERM, signal.SIG_DFL)

def stick(checkpoint, k):
    os.symlink(str(os.getpid()), os.path.join(storage, "pid"))
    ctypes.PyDLL(None).sleep(600)

def loop():
    for k in range(3):
        with tempfile.TemporaryDirectory() as folder:
            validation = train.ValidationTaskConfig({"k": k})
            train.report({}, train.Checkpoint(folder), f"c{k}", validation=validation)
    open(os.path.join(storage, "reported"), "w").close()

DataParallelTrainer(
    loop,
    run_config=train.RunConfig("run", storage, checkpoint_config=train.CheckpointConfig(1)),
    validation_config=train.ValidationConfig(stick),
).fit()
"""


@embedded_only
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_run_ends_its_validations_and_a_resumed_one_runs_them(
    shared_session, fit, tmp_path, eventually, stop
):
    address = sunglint.get_runtime_context().gcs_address
    with subprocess.Popen([sys.executable, "-c", DRIVER, address, tmp_path]) as driver:
        try:
            eventually(lambda: (tmp_path / "pid").is_symlink() and (tmp_path / "reported").exists())
            driver.send_signal(stop)
            driver.wait(30)
        finally:
            driver.kill()
    eventually(lambda: not psutil.pid_exists(int(os.readlink(tmp_path / "pid"))))

    run = {"checkpoint_config": CheckpointConfig(1, "k", "min")}
    unable = fit(lambda: listing(), scaling=ONE, run=run)
    assert unable.return_value == [(f"c{k}", "PENDING_VALIDATION", {}) for k in range(3)]
    config = ValidationConfig(lambda checkpoint, k: {"k": k})
    result = fit(lambda: None, scaling=ONE, run=run, validation_config=config)
    assert kept(result) == [("c2", {"k": 2}), ("c0", {"k": 0})]


@embedded_only
def test_a_loop_in_the_driver_validates_what_it_stores_on_s3(shared_session, s3):
    def loop():
        for step in range(3):
            save(f"c{step}", text=str(-step))
        return listing()

    result = DataParallelTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=0),
        run_config=train.RunConfig(
            "run", s3.new_uri(), checkpoint_config=CheckpointConfig(1, "score")
        ),
        validation_config=ValidationConfig(read_score),
    ).fit()
    expected = [("c2", "VALIDATED", {"score": -2}), ("c0", "VALIDATED", {"score": 0})]
    assert result.return_value == expected


@embedded_only
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_replaced_checkpoint_is_not_given_the_old_ones_result(
    shared_session, fit, tmp_path, num_workers
):
    def measure(checkpoint):
        if (found := read_score(checkpoint)) == {"score": 1}:
            (tmp_path / "begun").touch()
            threading.Event().wait()
        return found

    def loop():
        save("last", text="1")
        wait_for(tmp_path / "begun")
        save("last", text="2")
        own = Path(train.get_context().get_storage().experiment_fs_path, "own")
        own.mkdir()
        (own / "state").write_text("3")
        train.report(
            {}, Checkpoint(own), None, train.CheckpointUploadMode.NO_UPLOAD, validation=True
        )
        return listing()

    config = ValidationConfig(measure)
    result = fit(loop, scaling={"num_workers": num_workers}, validation_config=config)
    expected = [("last", "VALIDATED", {"score": 2}), ("own", "VALIDATED", {"score": 3})]
    assert result.return_value == expected


@embedded_only
def test_the_validations_that_ray_left_pending_are_run(shared_session, fit, tmp_path):
    shutil.copytree(Path(__file__).parent / "run_folders/ray-2.61", tmp_path / "run")
    file = tmp_path / "run/checkpoint_manager_snapshot.json"
    snapshot = json.loads(file.read_text())
    snapshot["pending_training_results"] = snapshot["checkpoint_results"][1:]
    snapshot["pending_validation_specs"] = [True, {"fn_kwargs": {"k": 2}, "timeout_s": None}]
    file.write_text(json.dumps(snapshot))
    config = ValidationConfig(lambda checkpoint, k=1: {"k": k})
    result = fit(lambda: None, scaling=ONE, validation_config=config)
    found = {metrics["text"]: metrics.get("k") for _, metrics in result.best_checkpoints}
    assert found == {"first": 1, "second": 2, "third": None}


@embedded_only
def test_a_bad_request_is_refused_at_the_report(shared_session, fit, tmp_path):
    def loop():
        for expected, validation in (
            ("a bool or a ValidationTaskConfig", {"k": 1}),
            ("as JSON", asking(k=object())),
            ("may take 65536 bytes", asking(k="x" * 70_000)),
        ):
            with pytest.raises((TypeError, ValueError), match=expected):
                train.report({}, Checkpoint(tmp_path / "run/logs"), validation=validation)
        with pytest.raises(ValueError, match="needs a checkpoint"):
            train.report({}, validation=True)

    assert fit(loop, scaling=ONE, validation_config=ValidationConfig(read_score)).metrics is None
    with pytest.raises(TypeError, match="validation function, with its fn_kwargs, goes to"):
        fit(loop, validation_config=ValidationConfig(read_score, asking(k=threading.Lock())))


@pytest.mark.parametrize(
    ("expected", "make"),
    [
        ("must be a function", lambda: ValidationConfig("score")),
        ("task_config", lambda: ValidationConfig(read_score, {"timeout_s": 1})),
        ("'num_cpu' is not an option", lambda: ValidationConfig(read_score, None, {"num_cpu": 1})),
        ("num_returns", lambda: ValidationConfig(read_score, None, {"num_returns": 2})),
        ("timeout_s", lambda: ValidationTaskConfig(timeout_s=0)),
        ("fn_kwargs", lambda: ValidationTaskConfig([1])),
        ("validation_config", lambda: DataParallelTrainer(zone, validation_config=read_score)),
    ],
)
def test_a_bad_setting_is_refused_by_name(expected, make):
    with pytest.raises((TypeError, ValueError), match=expected):
        make()
