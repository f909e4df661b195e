"""A run's folder on each kind of filesystem: what is kept, and what survives."""

import contextlib
import itertools
import json
import math
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest

from sunglint.core.storage import lock
from sunglint.core.storage.location import Location
from sunglint.train import Checkpoint, CheckpointConfig, Fault, Result, WorkerGroupError
from sunglint.train._faults import FaultKind, blamed
from sunglint.train._storage import growing_file, outages
from sunglint.train._storage.index import PAGE, PAGE_ENTRIES
from sunglint.train._storage.layout import Storage, Upload, log_file
from sunglint.train._storage.run_folder import RunFolder

FOLDERS = Path(__file__).parent / "run_folders"


@pytest.fixture(params=["local", "fsspec", "s3"])
def run(request, tmp_path):
    """The storage of a run that has not begun."""
    if request.param == "s3":
        return Storage(request.getfixturevalue("s3").new_uri(), "run")
    if request.param == "fsspec":
        return Storage("runs", "run", fsspec.filesystem("dir", path=str(tmp_path), fs=None))
    return Storage(tmp_path, "run")


local_only = pytest.mark.parametrize("run", ["local"], indirect=True)
s3_only = pytest.mark.parametrize("run", ["s3"], indirect=True)


def opened(run, **config):
    return contextlib.closing(RunFolder(run, CheckpointConfig(**config)))


def upload(run, where, files):
    with tempfile.TemporaryDirectory() as source:
        for name, text in files.items():
            Path(source, name).write_text(text)
        run.upload(Checkpoint(source), where)
    return where


def save(folder, text, name=None, **metrics):
    where = upload(folder.storage, folder.new_upload(name), {"a": text, "b": text})
    return folder.commit(where, {"text": text, **metrics})


def contents(checkpoint):
    with checkpoint.as_directory() as folder:
        return {file.name: file.read_text() for file in Path(folder).iterdir()}


def result_of(run):
    return Result.from_path(run.experiment_fs_path, run.storage_filesystem)


def kept(run):
    return [metrics["text"] for _, metrics in result_of(run).best_checkpoints]


def names(run):
    return sorted(set(run.folder.names()) - {".lock", ".leases", "run.json"})


def test_without_a_score_the_newest_are_kept(run):
    with opened(run, num_to_keep=2) as folder:
        for text in "wxyz":
            save(folder, text, name=text)
    assert kept(run) == names(run) == ["y", "z"]


@local_only
@pytest.mark.parametrize(
    ("order", "expected", "least"), [("max", ["4", "1", "3"], "1"), ("min", ["4", "3", "0"], "0")]
)
def test_the_best_and_the_latest_are_kept_and_nan_is_never_best(run, order, expected, least):
    config = {"checkpoint_score_attribute": "val/loss", "checkpoint_score_order": order}
    for step, loss in enumerate([np.float32(1), 5, math.nan, 5, math.nan]):
        with opened(run, num_to_keep=2, **config) as folder:
            save(folder, str(step), val={"loss": loss})
    assert kept(run) == expected
    result = result_of(run)
    assert contents(result.checkpoint)["a"] == "4"
    assert math.isnan(result.metrics["val"]["loss"])
    assert contents(result.get_best_checkpoint("val/loss", "min"))["a"] == least
    assert list(result.metrics_dataframe["text"]) == expected


@local_only
def test_a_checkpoint_without_the_score_ranks_low_with_one_warning(run, caplog):
    with opened(run, checkpoint_score_attribute="accuracy") as folder:
        save(folder, "scored", accuracy=0.1)
        save(folder, "x")
        save(folder, "y")
    assert kept(run) == ["x", "y", "scored"]
    assert caplog.text.count("checkpoint_score_attribute is 'accuracy'") == 1


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(allowed):
    """Let that many changes to any filesystem through, and no more."""
    steps = itertools.count()

    def mortal(function):
        def call(*args, **kwargs):
            if next(steps) >= allowed:
                raise Killed
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for step in ("rename", "replace", "fsync"):
            patch.setattr(os, step, mortal(getattr(os, step)))
        for step in ("write", "remove", "_copy_file"):
            patch.setattr(Location, step, mortal(getattr(Location, step)))
        yield


@pytest.mark.parametrize(
    ("run", "name", "driver_survives"),
    [
        *itertools.product(["local", "fsspec"], [None, "latest"], [False, True]),
        ("s3", None, True),
        ("s3", "latest", False),
    ],
    indirect=["run"],
)
def test_a_commit_cut_short_at_any_step_leaves_the_old_checkpoint_or_the_new(
    run, name, driver_survives, monkeypatch
):
    monkeypatch.setattr("sunglint.train._storage.index.PAGE_ENTRIES", 1)
    seen = set()
    for allowed in itertools.count():
        run.folder.remove()
        with opened(run, num_to_keep=1) as folder:
            save(folder, "old", name)
            with contextlib.suppress(Killed), killed_after(allowed):
                save(folder, "new", name)
                break
            if driver_survives:
                folder.tidy()
                assert names(run) == [os.path.basename(folder.latest.path)]
        result = result_of(run)
        text = result.metrics["text"]
        seen.add(text)
        assert contents(result.checkpoint) == {"a": text, "b": text}
        with opened(run) as folder:
            assert contents(folder.latest) == {"a": text, "b": text}
            visible = [each for each in names(run) if not each.startswith(PAGE)]
            assert visible == [name or os.path.basename(folder.latest.path)]
    assert seen == {"old", "new"}


@pytest.mark.parametrize("run", ["fsspec"], indirect=True)
@pytest.mark.parametrize("name", [None, "latest"])
def test_an_outage_at_any_step_of_a_checkpoint_is_outlasted(run, name, monkeypatch, caplog):
    def flaky(function):
        def call(*args, **kwargs):
            if threading.current_thread().name != "sunglint-lease" and next(steps) == failing:
                raise OSError("The server is away.")
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(outages, "FIRST_PAUSE_S", 0)
    for failing in itertools.count():
        run.folder.remove()
        with opened(run) as folder, pytest.MonkeyPatch.context() as patch:
            save(folder, "old", name)
            steps = itertools.count()
            for step in ("write", "names", "tree", "_kind", "_copy_file"):
                patch.setattr(Location, step, flaky(getattr(Location, step)))
            save(folder, "new", name)
        assert contents(result_of(run).checkpoint) == {"a": "new", "b": "new"}
        if next(steps) <= failing:
            break
    assert "Trying again for up to 60 s. The server is away." in caplog.text


@pytest.mark.parametrize("run", ["fsspec"], indirect=True)
def test_an_outage_that_lasts_is_the_systems_fault_and_spares_earlier_checkpoints(run, monkeypatch):
    def away(*arguments):
        raise ConnectionError("The server is away.")

    monkeypatch.setattr(outages, "PATIENCE_S", 0.01)
    with opened(run, num_to_keep=1) as folder:
        save(folder, "old")
        monkeypatch.setattr(Location, "_copy_file", away)
        with pytest.raises(ConnectionError) as caught:
            save(folder, "new")
    assert WorkerGroupError("", {0: caught.value}).fault == Fault("system", "storage", (0,))
    assert kept(run) == ["old"]


@local_only
@pytest.mark.parametrize(
    ("keep", "expected"),
    [(None, ["file"] * 3), (1, [*["file"] * 3, "folder", "folder", "deletion"])],
)
def test_files_are_always_flushed_and_folders_before_a_deletion(run, monkeypatch, keep, expected):
    def flush(descriptor):
        steps.append("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file")

    steps = []
    with opened(run, num_to_keep=keep) as folder:
        save(folder, "old")
        monkeypatch.setattr(os, "fsync", flush)
        monkeypatch.setattr(Location, "remove", lambda place: steps.append("deletion"))
        save(folder, "new")
    assert steps == expected


@local_only
def test_a_run_whose_folder_was_deleted_leaves_its_successors_alone(run):
    with opened(run) as first:
        run.folder.remove()
        with opened(run) as second:
            save(second, "second")
            with pytest.raises(RuntimeError, match="was deleted or moved while this run") as lost:
                save(first, "first")
    assert blamed(lost.value) == Fault(FaultKind.SYSTEM, "storage")
    assert kept(run) == ["second"]


@s3_only
def test_ctrl_c_while_a_stores_index_is_open_does_not_empty_it(run):
    class Interrupting:
        def __getattr__(self, name):
            return getattr(run.storage_filesystem, name)

        def open_output_stream(self, *args, **kwargs):
            stream = run.storage_filesystem.open_output_stream(*args, **kwargs)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            return stream

    index = run.folder / "run.json"
    index.write(b"old")
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            Location(index.path, Interrupting()).write(b"new")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert index.read() in (b"old", b"new")


def test_pruning_that_a_kill_cut_short_is_finished_in_silence(run, caplog):
    with opened(run, num_to_keep=1) as folder, pytest.MonkeyPatch.context() as patch:
        save(folder, "old", "old")
        patch.setattr(Location, "remove", lambda place: None)
        save(folder, "new", "new")
    with opened(run):
        assert (names(run), caplog.text) == (["new"], "")


def test_a_name_used_again_replaces_the_whole_checkpoint(run):
    with opened(run) as folder:
        first, second = folder.new_upload("best"), folder.new_upload("best")
        upload(run, first, {"a": "1", "stale": "1"})
        upload(run, second, {"a": "2"})
        assert contents(folder.commit(first, {"text": "1"})) == {"a": "1", "stale": "1"}
        checkpoint = folder.commit(second, {"text": "2"})
    assert checkpoint.path == run.build_checkpoint_path_from_name("best")
    assert (contents(checkpoint), kept(run), names(run)) == ({"a": "2"}, ["2"], ["best"])


def test_a_half_written_checkpoint_is_skipped_with_a_warning_and_spoils_no_later_one(run, caplog):
    with opened(run) as folder:
        save(folder, "whole", "epoch-1")
        upload(run, folder.new_upload("epoch-2"), {"stale": "half"})
    with opened(run) as folder:
        assert contents(folder.latest)["a"] == "whole"
        assert contents(save(folder, "again", "epoch-2")) == {"a": "again", "b": "again"}
    assert "was left half-written, and is skipped" in caplog.text


@pytest.mark.parametrize("run", ["local", "s3"], indirect=True)
@pytest.mark.parametrize(
    ("damage", "warning"),
    [
        (lambda place: place.remove(), "missing"),
        (lambda place: (place / "b").write(b"n"), "incomplete"),
    ],
)
def test_a_checkpoint_that_was_damaged_later_is_skipped_with_a_warning(
    run, damage, warning, caplog
):
    with opened(run) as folder:
        save(folder, "old").set_metadata({"may": "change"})
        save(folder, "new", "newer")
        damage(run.folder / "newer")
        assert kept(run) == ["old"]
        folder.tidy()
        assert contents(folder.latest)["a"] == "old"
        save(folder, "new", "newest")
    damage(run.folder / "newest")
    with opened(run) as folder:
        assert contents(folder.latest)["a"] == "old"
    assert f"newest is {warning}, and is skipped" in caplog.text


@local_only
def test_a_reader_whose_checkpoint_is_pruned_as_it_looks_gets_the_next(run, monkeypatch, caplog):
    with opened(run, num_to_keep=1) as folder:
        save(folder, "old")

        def prune_first(place):
            monkeypatch.undo()
            save(folder, "new")
            return place.tree()

        monkeypatch.setattr(Location, "tree", prune_first)
        assert (kept(run), caplog.text) == (["new"], "")


def test_a_pipe_in_a_checkpoint_is_an_error_and_not_a_hang(run, tmp_path):
    (tmp_path / "source").mkdir()
    os.mkfifo(tmp_path / "source" / "pipe")
    with opened(run) as folder, pytest.raises(OSError, match=r"Cannot copy .*source/pipe"):
        run.upload(Checkpoint(tmp_path / "source"), folder.new_upload())


def test_a_folder_that_the_user_made_under_a_checkpoints_name_keeps_its_files(run):
    (run.folder / "mine").make_folder()
    (run.folder / "mine/notes").write(b"keep")
    with opened(run) as folder:
        upload(run, folder.new_upload("mine"), {"half": "x"})
        folder.tidy()
        assert contents(save(folder, "x", "mine")) == {"a": "x", "b": "x", "notes": "keep"}
    assert names(run) == ["mine"]


def test_pruning_a_folder_spares_a_kept_checkpoint_inside_it(run):
    with opened(run, num_to_keep=1) as folder:
        for name in ("outer", "outer/inner"):
            written = upload(run, folder.new_upload(name, in_place=True), {"a": name})
            assert run.name_of(folder.commit(written, {"text": name})) == name
    assert contents(result_of(run).checkpoint) == {"a": "outer/inner"}


def test_a_checkpoint_with_no_files_is_still_a_checkpoint(run):
    with opened(run) as folder:
        folder.commit(upload(run, folder.new_upload(), {}), {"text": "empty"})
        with pytest.raises(FileNotFoundError, match="absent does not exist"):
            folder.commit(Upload("absent", "absent"), {})
    assert (kept(run), contents(result_of(run).checkpoint)) == (["empty"], {})


@local_only
@pytest.mark.parametrize("name", ["run.json", "Logs", "journal.jsonl.1", "a/../..", "/a", ".lock"])
def test_a_checkpoint_cannot_take_the_runs_own_names_or_leave_its_folder(run, name):
    with opened(run) as folder, pytest.raises(ValueError, match="checkpoint_dir_name"):
        folder.new_upload(name)


@local_only
def test_the_index_stays_small_however_many_checkpoints_are_kept(run, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    config = {"checkpoint_score_attribute": "score", "num_to_keep": 150}
    scores = [(step * 37) % 200 for step in range(200)]
    with opened(run, **config) as folder:
        for score in scores:
            save(folder, str(score), score=score)
    assert kept(run) == [str(score) for score in range(50, 200)]
    stored = json.loads((run.folder / "run.json").read())
    assert len(stored["checkpoints"]) <= PAGE_ENTRIES
    assert [name for name in names(run) if name[0] == "."] == sorted(stored["pages"])


@local_only
def test_a_run_folder_can_be_moved_between_a_disk_and_a_store(run, s3):
    with opened(run) as folder:
        save(folder, "x")
    moved = Storage(s3.new_uri(), "other")
    run.folder.copy_into(moved.folder)
    with opened(moved) as folder:
        assert contents(folder.latest)["a"] == "x"


def test_two_live_runs_cannot_share_a_folder(run):
    with opened(run):
        with pytest.raises(RuntimeError, match="Another live run"):
            opened(run)
        assert lock.is_live(run.folder)
    assert not lock.is_live(run.folder)


@pytest.mark.parametrize("kind", ["local", "s3"])
def test_a_killed_runs_folder_is_free_at_once_even_if_a_child_of_it_lives(
    kind, tmp_path, request, caplog
):
    path = str(tmp_path) if kind == "local" else request.getfixturevalue("s3").new_uri()
    program = (
        "import os, sys\n"
        "from sunglint.train import CheckpointConfig\n"
        "from sunglint.train._storage import layout, run_folder\n"
        "folder = run_folder.RunFolder(layout.Storage(sys.argv[1], 'run'), CheckpointConfig())\n"
        "if os.fork() == 0: print(flush=True)\n"
        "os.read(0, 1)\n"
        "os._exit(0)\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(RuntimeError, match="Another live run"):
            opened(Storage(path, "run"))
        holder.kill()
        holder.wait()
        with opened(Storage(path, "run")):
            assert "Waiting" not in caplog.text


@s3_only
def test_a_file_that_is_replaced_as_it_is_opened_is_read_whole(run, monkeypatch):
    file, open_it = run.folder / "lease", Location._opened
    file.write(b"short")

    def open_and_replace(self):
        stream = open_it(self)
        monkeypatch.undo()
        file.write(b"a longer version")
        return stream

    monkeypatch.setattr(Location, "_opened", open_and_replace)
    assert file.read() == b"a longer version"


@s3_only
def test_a_run_on_another_machine_keeps_its_folder_while_it_renews_its_lease(run, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_S", 0.02)
    monkeypatch.setattr(lock, "_machine", lambda: os.urandom(8).hex())
    with opened(run) as folder:
        with pytest.raises(RuntimeError, match=rf"Another live run \(process {os.getpid()} on "):
            opened(run)
        save(folder, "x")


@s3_only
@pytest.mark.parametrize("machine", [lambda: "this", lambda: os.urandom(8).hex()])
def test_a_frozen_run_loses_its_folder_and_can_change_nothing_when_it_wakes(
    run, machine, monkeypatch
):
    monkeypatch.setattr(lock._Lease, "_renew", lambda self: None)
    monkeypatch.setattr(lock, "EXPIRE_S", 0)
    monkeypatch.setattr(lock, "_machine", machine)
    with opened(run, num_to_keep=1) as frozen:
        save(frozen, "before")
        with opened(run) as successor:
            save(successor, "after")
        for act in (lambda: save(frozen, "late"), frozen.tidy):
            with pytest.raises(RuntimeError, match="Another run has taken"):
                act()
    assert kept(run) == ["before", "after"]


@s3_only
def test_of_two_runs_that_find_a_folder_free_at_once_one_withdraws(run, monkeypatch):
    with contextlib.ExitStack() as rival:

        def let_a_rival_in(self, generations):
            monkeypatch.undo()
            rival.enter_context(opened(run))

        monkeypatch.setattr(lock._Lease, "_outwait", let_a_rival_in)
        with pytest.raises(RuntimeError, match="at the same moment"):
            opened(run)


@local_only
@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("run.json", '{"format": 2}', "has format 2"),
        ("run.json", '{"format": 1, "checkp', "is damaged"),
        ("run.json", "[]", "is damaged"),
        ("run.json", '{"format": 1, "checkpoints": [], "pages": [".index-0"]}', "is damaged"),
        ("run.json", '{"format": 1, "checkpoints": [], "discard": ["../x"]}', "is damaged"),
        (
            "run.json",
            '{"format": 1, "checkpoints": [{"number": 1, "name": "..", "metrics": {}}]}',
            "is damaged",
        ),
        ("checkpoint_manager_snapshot.json", "{}", "is damaged"),
    ],
)
def test_an_index_that_cannot_be_read_is_refused_and_left_alone(run, file, text, message):
    run.folder.make_folder()
    (run.folder / file).write(text.encode())
    with pytest.raises(ValueError, match=message):
        opened(run)
    assert (run.folder / file).read().decode() == text


@local_only
def test_a_folder_that_ray_wrote_resumes_and_is_pruned_by_its_scores(run):
    shutil.copytree(FOLDERS / "ray-2.61", run.local_path)
    snapshot = (run.folder / "checkpoint_manager_snapshot.json").read()
    assert kept(run) == ["third", "first", "second"]
    with opened(run, num_to_keep=2, checkpoint_score_attribute="val/score") as folder:
        assert contents(folder.latest)["a"] == "third"
        assert folder.latest.get_metadata() == {"step": 2}
        save(folder, "fourth", val={"score": 7})
    assert kept(run) == ["fourth", "second"]
    assert (run.folder / "checkpoint_manager_snapshot.json").read() == snapshot


@local_only
def test_a_full_disk_names_the_file_and_spares_earlier_checkpoints(run, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    with opened(run, num_to_keep=1) as folder:
        save(folder, "old")
        where = upload(run, folder.new_upload(), {"a": "new"})
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match=r"No space left on device: .*run\.json"):
            folder.commit(where, {})
    assert contents(result_of(run).checkpoint)["a"] == "old"


@local_only
def test_a_journal_is_read_past_torn_lines_and_records_of_later_releases(run, caplog):
    line = '{"kind": "state", "at": 1, "state": "RUNNING", "attempt": 1, "new": 1}\n'
    others = '{"kind": "new", "at": 2, "attempt": 1}\n{"kind": "report"}\n[]\n'
    for text in (line + others + line[:20], line.replace("RUNNING", "FINISHED")):
        with opened(run) as folder:
            folder.journal_file.write(text.encode())
    assert [entry.state for entry in result_of(run).timeline] == ["RUNNING", "FINISHED"]
    assert "Skipped 3 unreadable line(s)" in caplog.text


def test_a_run_that_is_neither_over_nor_live_reads_as_aborted(run):
    with opened(run) as folder:
        folder.journal_file.write(b'{"kind": "state", "at": 1, "state": "RUNNING", "attempt": 1}\n')
        folder.journal_file.flush()
        assert result_of(run).timeline[-1].state == "RUNNING"
    end = result_of(run).timeline[-1]
    assert (end.state, end.fault.kind) == ("ABORTED", "abort")


def test_a_log_grows_across_parts_and_writers_and_arrives_unasked(run, monkeypatch, eventually):
    monkeypatch.setattr(growing_file, "PART_BYTES", 6)
    monkeypatch.setattr(growing_file, "SEND_AFTER_S", 0.01)
    file, said = run.folder / "logs/attempt-1/rank-0.log", b""
    for _ in range(2):
        with contextlib.closing(growing_file.GrowingFile(log_file(run.folder, 1, 0))) as log:
            for line in (b"one\n", b"two\n", b"3\n"):
                log.write(line)
                said += line
                eventually(
                    lambda said=said: said == b"".join(p.read() for p in growing_file.parts(file))
                )


@local_only
def test_what_a_log_cannot_store_is_warned_of_once_and_stored_later(run, caplog):
    run.folder.make_folder()
    (run.folder / "logs").write(b"in the way")
    with contextlib.closing(growing_file.GrowingFile(log_file(run.folder, 1, 0))) as log:
        log.write(b"one\n")
        log.write(b"two\n")
        (run.folder / "logs").remove()
    assert (run.folder / "logs/attempt-1/rank-0.log").read() == b"one\ntwo\n"
    assert caplog.text.count("Cannot write to") == 1


def test_a_checkpoint_copies_its_files_and_metadata_to_and_from_any_filesystem(run, tmp_path):
    source = tmp_path / "source"
    (source / "deep" / "empty").mkdir(parents=True)
    (source / "deep" / "é 1%20+?.gz").write_bytes(b"\0\1")
    with opened(run) as folder:
        run.upload(Checkpoint.from_directory(source), where := folder.new_upload())
        stored = folder.commit(where, {})
    assert stored.get_metadata() == {}
    stored.set_metadata({"a": 1, "b": 1})
    stored.update_metadata({"b": 2})
    copy = Checkpoint(stored.path, stored.filesystem).to_directory(tmp_path / "copy")
    assert Path(copy, "deep", "é 1%20+?.gz").read_bytes() == b"\0\1"
    assert Path(copy, "deep", "empty").is_dir()
    assert Checkpoint(copy).get_metadata() == {"a": 1, "b": 2}
    with stored.as_directory() as lent:
        assert sorted(os.listdir(lent)) == [".metadata.json", "deep"]
    assert os.path.exists(lent) == (run.local_path is not None)
    with pytest.raises(ValueError, match="into itself"):
        Checkpoint(source).to_directory(source / "deep")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        Checkpoint(stored.path + "-absent", stored.filesystem).to_directory()
