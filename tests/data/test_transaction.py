"""A commit whose process is killed at any step is finished or undone by the next write."""

import itertools
import os
import signal
import subprocess
import sys

import pytest

from sunglint.core.storage.location import Location
from sunglint.data._sinks.staging import Stage
from sunglint.data._sinks.transaction import Transaction, contents, new_write_id, repair

OLD = {"a": b"old a", "k=1/b": b"old b", "k=2/c": b"old c"}
NEW = {"a": b"new a", "k=2/d": b"new d", "k=3/e": b"new e"}

# Each line of input is a folder and a number. A fork overwrites the folder with NEW, and is killed
# just before that change to a file. Then another begins to repair it, and is killed likewise.
KILLER = f"""
import os, signal, sys
from sunglint.core.storage.location import Location
from sunglint.data._sinks import staging, transaction as t

def overwrite(folder):
    write = t.Transaction(folder, t.new_write_id())
    write.begin()
    stage = staging.Stage(write.staging.path)
    for name, content in {NEW!r}.items():
        Location(stage.reserve(name), folder.remote).write(content)
    count_down(steps)
    write.commit(stage.files, t.contents(folder))
    write.close()

def count_down(steps):
    left = iter(range(steps))
    def fatal(function):
        def call(*arguments):
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)
        return call
    t._rename, t._delete_file = fatal(t._rename), fatal(t._delete_file)
    Location.write, Location.remove = fatal(Location.write), fatal(Location.remove)

def forked(work):
    if not (pid := os.fork()):
        work(Location.parse(path))
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

for line in sys.stdin:
    path, steps = line.split()[0], int(line.split()[1])
    status = forked(overwrite)
    forked(lambda folder: (count_down(steps % 3), t.repair(folder)))
    print(status, flush=True)
"""


def filled(folder, files):
    for name, content in files.items():
        (folder / name).parent.make_folder()
        (folder / name).write(content)
    return folder


def held(folder):
    return {name: (folder / name).read() for name in contents(folder)}


@pytest.fixture(scope="module")
def kill_after():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLER], **pipes) as killer:

        def kill_after(path, steps):
            print(path, steps, file=killer.stdin, flush=True)
            return int(killer.stdout.readline())

        yield kill_after


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_killed_overwrite_ends_as_all_old_files_or_all_new(request, tmp_path, kill_after, store):
    outcomes = []
    for steps in itertools.count(step=1 if store == "local" else 3):
        path = request.getfixturevalue("s3").new_uri() if store == "s3" else tmp_path / str(steps)
        folder = filled(Location.parse(path), OLD)
        status = kill_after(path, steps)
        repair(folder)
        outcomes.append(held(folder))
        assert not [name for name in folder.tree() if name.endswith((".staged", ".old"))]
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == [OLD, NEW]
    assert sorted(folder.names()) == ["a", "k=2", "k=3"]


def test_a_live_write_is_left_alone_by_another(tmp_path):
    folder = Location.parse(tmp_path)
    write = Transaction(folder, new_write_id())
    write.begin()
    stage = Stage(write.staging.path)
    Location(stage.reserve("a")).write(b"new")
    repair(folder)
    assert held(folder) == {}
    write.commit(stage.files)
    repair(folder)
    write.close()
    assert held(folder) == {"a": b"new"}
    assert os.listdir(tmp_path) == ["a"]


def test_a_commit_that_fails_is_undone_at_once(tmp_path):
    folder = filled(Location.parse(tmp_path), OLD)
    write = Transaction(folder, new_write_id())
    write.begin()
    stage = Stage(write.staging.path)
    for name, content in NEW.items():
        Location(stage.reserve(name)).write(content)
    stage.reserve("never written")
    with pytest.raises(FileNotFoundError):
        write.commit(stage.files, contents(folder))
    write.close()
    assert held(folder) == OLD
    assert sorted(os.listdir(tmp_path)) == ["a", "k=1", "k=2"]


def test_an_overwrite_deletes_a_link_and_not_what_it_points_to(tmp_path):
    elsewhere = filled(Location.parse(tmp_path / "elsewhere"), OLD)
    write = Transaction(folder := Location.parse(tmp_path / "out"), new_write_id())
    write.begin()
    os.symlink(elsewhere.path, tmp_path / "out" / "link")
    write.commit([], contents(folder))
    write.close()
    assert folder.names() == []
    assert held(elsewhere) == OLD
