"""Checkpoints on disk: what is kept, and what survives."""

import contextlib
import itertools
import json
import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from sunglint.train import Checkpoint, CheckpointConfig, Result
from sunglint.train._run_folder import RunFolder


def opened(path, **config):
    return contextlib.closing(RunFolder(str(path), CheckpointConfig(**config)))


def save(folder, text, name=None, **metrics):
    upload = folder.new_upload()
    for file in ("a", "b"):
        Path(upload, file).write_text(text)
    return folder.commit(upload, name, {"text": text, **metrics})


def contents(checkpoint):
    return {file.name: file.read_text() for file in Path(checkpoint.path).iterdir()}


def kept(path):
    return [metrics["text"] for _, metrics in Result.from_path(path).best_checkpoints]


def test_without_a_score_the_newest_are_kept(tmp_path):
    with opened(tmp_path, num_to_keep=2) as folder:
        for text in "wxyz":
            save(folder, text, name=text)
    assert kept(tmp_path) == ["y", "z"]
    assert sorted(os.listdir(tmp_path)) == [".lock", "run.json", "y", "z"]


@pytest.mark.parametrize(
    ("order", "expected", "least"), [("max", ["4", "1", "3"], "1"), ("min", ["4", "3", "0"], "0")]
)
def test_the_best_and_the_latest_are_kept_and_nan_is_never_best(tmp_path, order, expected, least):
    config = {"checkpoint_score_attribute": "val/loss", "checkpoint_score_order": order}
    for step, loss in enumerate([np.float32(1), 5, math.nan, 5, math.nan]):
        with opened(tmp_path, num_to_keep=2, **config) as folder:
            save(folder, str(step), val={"loss": loss})
    assert kept(tmp_path) == expected
    result = Result.from_path(tmp_path)
    assert contents(result.checkpoint)["a"] == "4"
    assert contents(result.get_best_checkpoint("val/loss", "min"))["a"] == least
    assert list(result.metrics_dataframe["text"]) == expected


def test_a_checkpoint_without_the_score_ranks_low_with_one_warning(tmp_path, caplog):
    with opened(tmp_path, checkpoint_score_attribute="accuracy") as folder:
        save(folder, "scored", accuracy=0.1)
        save(folder, "x")
        save(folder, "y")
    assert kept(tmp_path) == ["x", "y", "scored"]
    assert caplog.text.count("checkpoint_score_attribute is 'accuracy'") == 1


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", [None, "latest"])
def test_a_commit_cut_short_at_any_step_leaves_the_old_checkpoint_or_the_new(tmp_path, name):
    seen = set()
    for allowed in itertools.count():
        path = tmp_path / str(allowed)
        with opened(path, num_to_keep=1) as folder, pytest.MonkeyPatch.context() as patch:
            save(folder, "old", name)
            steps = itertools.count()

            def mortal(function, steps=steps, allowed=allowed):
                def call(*args, **kwargs):
                    if next(steps) >= allowed:
                        raise Killed
                    return function(*args, **kwargs)

                return call

            for step in ("rename", "replace", "fsync", "remove", "unlink", "rmdir"):
                patch.setattr(os, step, mortal(getattr(os, step)))
            try:
                save(folder, "new", name)
                break
            except Killed:
                pass
        result = Result.from_path(path)
        text = result.metrics["text"]
        seen.add(text)
        assert contents(result.checkpoint) == {"a": text, "b": text}
        with opened(path) as folder:
            assert contents(folder.latest) == {"a": text, "b": text}
            assert contents(save(folder, "next", name)) == {"a": "next", "b": "next"}
        assert [each for each in os.listdir(path) if each.startswith(".")] == [".lock"]
    assert seen == {"old", "new"}


def test_a_folder_that_the_user_made_under_a_checkpoints_name_keeps_its_files(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").write_text("keep")
    with opened(tmp_path) as folder:
        assert contents(save(folder, "x", "mine")) == {"a": "x", "b": "x", "notes": "keep"}


def test_a_deleted_checkpoint_is_skipped_with_a_warning(tmp_path, caplog):
    with opened(tmp_path) as folder:
        save(folder, "old")
        shutil.rmtree(gone := save(folder, "new").path)
    with opened(tmp_path) as folder:
        assert contents(folder.latest)["a"] == "old"
    assert f"{gone} is missing" in caplog.text


def test_a_run_folder_can_be_moved(tmp_path):
    with opened(tmp_path / "before") as folder:
        save(folder, "x")
    (tmp_path / "before").rename(tmp_path / "after")
    assert contents(Result.from_path(tmp_path / "after").checkpoint)["a"] == "x"


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    with opened(tmp_path), pytest.raises(RuntimeError, match="Another live run"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("run.json", '{"format": 2}', "has format 2"),
        ("run.json", '{"format": 1, "checkp', "is damaged"),
        ("run.json", "[]", "is damaged"),
        (
            "run.json",
            json.dumps({"format": 1, "checkpoints": [{"number": 1, "name": "..", "metrics": {}}]}),
            "is damaged",
        ),
        ("checkpoint_manager_snapshot.json", "{}", "a run of Ray Train"),
    ],
)
def test_an_index_that_cannot_be_read_is_refused_and_left_alone(tmp_path, file, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path)
    assert (tmp_path / file).read_text() == text


def test_a_full_disk_names_the_file_and_spares_earlier_checkpoints(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with opened(tmp_path, num_to_keep=1) as folder:
        save(folder, "old")
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"No space left on device: .*run\.json"):
            save(folder, "new")
    assert contents(Result.from_path(tmp_path).checkpoint)["a"] == "old"


def test_a_journal_whose_last_line_was_cut_short_is_still_read(tmp_path):
    with opened(tmp_path):
        line = '{"kind": "state", "at": 1, "state": "RUNNING", "attempt": 1, "reason": null}\n'
        (tmp_path / "journal.jsonl").write_text(line + line[:20])
    assert [entry.state for entry in Result.from_path(tmp_path).timeline] == ["RUNNING"]


def test_a_checkpoint_copies_its_files_and_metadata(tmp_path):
    (tmp_path / "source" / "deep").mkdir(parents=True)
    (tmp_path / "source" / "deep" / "é 1.bin").write_bytes(b"\0\1")
    checkpoint = Checkpoint.from_directory(tmp_path / "source")
    assert checkpoint.get_metadata() == {}
    checkpoint.set_metadata({"a": 1, "b": 1})
    checkpoint.update_metadata({"b": 2})
    copy = checkpoint.to_directory(tmp_path / "copy")
    assert Path(copy, "deep", "é 1.bin").read_bytes() == b"\0\1"
    assert Checkpoint(copy, checkpoint.filesystem).get_metadata() == {"a": 1, "b": 2}
    with pytest.raises(ValueError, match="into itself"):
        checkpoint.to_directory(tmp_path / "source" / "deep")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        Checkpoint(tmp_path / "absent").to_directory()
