"""Whole runs on each way of naming storage, and what is said of it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import fsspec
import pytest

from sunglint import train
from sunglint.core.uris import scrub, without_secrets
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.util import state

FOLDERS = Path(__file__).parent / "run_folders"


def counting_to(last, fail_at=None):
    def loop():
        rank, first = train.get_context().get_world_rank(), 0
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                first = int(Path(folder, f"rank-{rank}").read_text()) + 1
        print("from", first)
        for step in range(first, last + 1):
            if fail_at == step != first:
                raise ValueError("Cannot read s3://me:hunter2@bucket/data")
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, f"rank-{rank}").write_text(str(step))
                train.report({"step": step}, train.Checkpoint(folder))
        return first

    return loop


def fit(loop, workers=1, **run):
    config = train.RunConfig(
        "run",
        failure_config=train.FailureConfig(1),
        checkpoint_config=train.CheckpointConfig(2),
        **run,
    )
    scaling = train.ScalingConfig(num_workers=workers)
    return DataParallelTrainer(loop, run_config=config, scaling_config=scaling).fit()


def test_a_run_on_s3_recovers_and_tells_its_story_without_its_credentials(
    shared_session, s3, tmp_path, caplog
):
    uri = s3.new_uri()
    result = fit(counting_to(3, fail_at=2), workers=2, storage_path=uri)
    assert (result.metrics, result.return_value) == ({"step": 3}, 2)
    read = train.Result.from_path(result.path, result.filesystem)
    assert [metrics["step"] for _, metrics in read.best_checkpoints] == [2, 3]
    assert read.timeline == result.timeline
    with read.checkpoint.as_directory() as folder:
        assert sorted(os.listdir(folder)) == ["rank-0", "rank-1"]

    copy = Path(train.Checkpoint(result.path, result.filesystem).to_directory(tmp_path))
    assert "from 2" in (copy / "logs/attempt-2/rank-1.log").read_text()
    journal = (copy / "journal.jsonl").read_text()
    history = json.dumps([event.fields for event in state.list_events(limit=10_000)])
    for text in (journal, history):
        assert "Cannot read s3://bucket/data" in text
        assert "hunter2" not in text
    stored = "".join(file.read_text() for file in copy.rglob("*") if file.is_file())
    shown = repr((result, train.RunConfig("run", uri), train.RunConfig("run", uri).storage_context))
    for text in (stored, history, caplog.text, shown):
        assert s3.access_key not in text
        assert s3.secret_key not in text


def test_a_run_on_an_fsspec_filesystem_resumes(session, tmp_path):
    run = {"storage_path": "runs", "storage_filesystem": fsspec.filesystem("dir", path=tmp_path)}
    fit(counting_to(0), **run)
    result = fit(counting_to(1), **run)
    assert (result.return_value, result.path) == (1, "runs/run")
    assert train.Result.from_path(tmp_path / "runs/run").metrics == {"step": 1}


def test_storage_that_workers_do_not_share_is_an_error_and_not_a_loss(session, tmp_path):
    with pytest.raises(train.TrainingFailedError, match="does not see the run's folder"):
        fit(counting_to(0), storage_path=f"memory://{tmp_path.name}")


@pytest.mark.parametrize("written_by", ["ray-2.61", "format-1"])
def test_a_folder_that_ray_or_an_earlier_release_wrote_resumes(session, written_by, tmp_path):
    shutil.copytree(FOLDERS / written_by, tmp_path / "run")

    def loop():
        with train.get_checkpoint().as_directory() as folder:
            return Path(folder, "a").read_text()

    result = fit(loop, storage_path=tmp_path)
    assert (result.return_value, result.metrics["val"]) == ("third", {"score": 1})
    assert sorted(metrics["text"] for _, metrics in result.best_checkpoints) == [
        "first",
        "second",
        "third",
    ]
    assert result.timeline[-1].attempt == (2 if written_by == "format-1" else 1)


@pytest.mark.parametrize("filesystem", [None, fsspec.filesystem("file")])
@pytest.mark.parametrize("path", ["runs", "~/runs", "file://{}/runs"])
def test_a_local_storage_path_is_fixed_when_it_is_given(path, filesystem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    config = train.RunConfig("run", path.format(tmp_path), filesystem)
    monkeypatch.chdir("/")
    assert config.storage_context.experiment_fs_path == str(tmp_path / "runs/run")


def test_the_uri_that_is_recorded_for_a_run_leads_back_to_it(s3):
    folder = train.RunConfig("50%25 #1?", s3.uri(f"{s3.bucket}/é b")).storage_context.folder
    assert folder.path == f"{s3.bucket}/é b/50%25 #1?"
    with_keys = folder.uri.replace("//", f"//{s3.access_key}:{s3.secret_key}@")
    assert train.Checkpoint(with_keys).path == folder.path


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://bucket/a@b/c", "s3://bucket/a@b/c"),
        ("s3://key:se%2Fcret@bucket/runs", "s3://bucket/runs"),
        ("s3://key:se/cr@t@bucket/runs", "s3://bucket/runs"),
        ("https://token@host/runs?sig=secret", "https://host/runs"),
        ("hdfs://host:8020/a@b", "hdfs://host:8020/a@b"),
        ("abfs://box@account/runs?sig=secret", "abfs://box@account/runs"),
        ("s3://b?secret_key=x&endpoint_override=host%3A9", "s3://b?endpoint_override=host:9"),
    ],
)
def test_a_uri_is_shown_without_its_secrets(uri, shown):
    assert without_secrets(uri) == shown
    assert scrub(f"Cannot open '{uri}', sorry") == f"Cannot open '{shown}', sorry"


@pytest.mark.parametrize("fault", ["wrong secret", "unescaped secret", "option", "scheme"])
def test_an_error_about_a_uri_does_not_repeat_its_credentials(s3, fault):
    secret = "hunter2/hunter2" if fault == "unescaped secret" else "hunter2"
    uri = s3.new_uri().replace(s3.secret_key, secret) + "&colour=red" * (fault == "option")
    with pytest.raises((OSError, ValueError), match=s3.bucket) as caught:
        train.Result.from_path(uri.replace("s3", "s4", fault == "scheme"))
    text = "".join(traceback.format_exception(caught.value))
    assert "hunter2" not in text
    assert s3.access_key not in text


FILLS_THE_DISK = """
import os, sys, tempfile
from sunglint import train
from sunglint.train.data_parallel_trainer import DataParallelTrainer

def loop(sizes):
    for size in sizes["each"]:
        with tempfile.TemporaryDirectory() as folder:
            with open(os.path.join(folder, "weights"), "wb") as file:
                file.write(bytes(size))
            train.report({"size": size}, train.Checkpoint(folder))

config = train.RunConfig("run", sys.argv[1], checkpoint_config=train.CheckpointConfig(1))
try:
    DataParallelTrainer(loop, train_loop_config={"each": [9, 2**21]}, run_config=config).fit()
except train.TrainingFailedError as error:
    print(error.fault.kind, error)
result = train.Result.from_path(sys.argv[1] + "/run")
print(result.timeline[-1].state, os.path.getsize(result.checkpoint.path + "/weights"))
"""


def test_a_disk_that_fills_during_a_checkpoint_is_named_and_earlier_ones_are_intact(tmp_path):
    def on_a_small_disk(*command):
        script = 'mount -t tmpfs -o size=1m none "$0" && exec "$@"'
        isolated = ["unshare", "--mount", "sh", "-c", script, tmp_path, *command]
        return subprocess.run(isolated, capture_output=True, text=True, timeout=100)

    if not shutil.which("unshare") or on_a_small_disk("true").returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("mounting needs root on Linux")
    done = on_a_small_disk(sys.executable, "-c", FILLS_THE_DISK, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("system ")
    assert f"No space left on device: '{tmp_path}/run/" in done.stdout
    assert done.stdout.endswith("ERRORED 9\n")
