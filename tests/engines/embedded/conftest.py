"""Fixtures that run whole programs, and watch the processes and files that they leave."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

PRELUDE = "import os, signal, sys, time\nimport sunglint as ray\n"


def _is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Program:
    """A running script. Its stdout is read line by line, and its stderr is kept in a file."""

    def __init__(self, path, prefix, env):
        self._stderr_path = path.with_suffix(".stderr")
        self._seen = set()
        with self._stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, str(path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                encoding="utf-8",
                errors="replace",
                cwd=path.parent,
                env=os.environ | env,
                start_new_session=True,
            )

    @property
    def stderr(self):
        return self._stderr_path.read_text(errors="replace")

    def read(self):
        line = self.process.stdout.readline()
        assert line, f"the program ended early:\n{self.stderr}"
        return line.rstrip("\n")

    def write(self, line=""):
        print(line, file=self.process.stdin, flush=True)

    def descendants(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return list(self._seen)

    def finish(self, status=0):
        """Wait for the end, and return the lines of stdout that have not been read."""
        self.process.stdin.close()
        lines = self.process.stdout.read().splitlines()
        assert self.process.wait(60) == status, self.stderr
        return lines

    def close(self):
        processes = self.descendants()
        self.process.kill()
        self.process.wait()
        deadline = time.monotonic() + 5
        # The session gets the chance to remove its own files.
        while any(map(_is_running, processes)) and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in filter(_is_running, processes):
            process.kill()
        self.process.stdout.close()
        with contextlib.suppress(OSError):
            self.process.stdin.close()


@pytest.fixture
def launch(tmp_path):
    """`launch(source)` starts a script that has `os`, `signal`, `sys`, `time` and `ray`."""
    programs = []

    def launch(source, prefix=(), **env):
        path = tmp_path / f"program_{len(programs)}.py"
        path.write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")
        programs.append(Program(path, prefix, env))
        return programs[-1]

    yield launch
    for program in programs:
        program.close()


@pytest.fixture
def run(launch):
    """`run(source)` runs such a script to a clean end, and returns its lines of stdout."""
    return lambda *args, **kwargs: launch(*args, **kwargs).finish()


@pytest.fixture
def running():
    """`running(processes)` lists those of the psutil processes that have not ended."""
    return lambda processes: list(filter(_is_running, processes))


@pytest.fixture
def shared_memory():
    """`shared_memory(session_name)` is the folder that holds that session's shared memory."""
    return lambda session_name: Path(f"/dev/shm/sunglint-{session_name}")


@pytest.fixture
def bytes_under():
    """`bytes_under(folder)` is the space that the folder's files really take."""

    def bytes_under(folder):
        total = 0
        for parent, _, names in os.walk(folder):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    total += os.lstat(os.path.join(parent, name)).st_blocks * 512
        return total

    return bytes_under


@pytest.fixture
def stderr(capfd):
    """`stderr()` is all that this process has written there during the test."""
    parts = []

    def stderr():
        parts.append(capfd.readouterr().err)
        return "".join(parts)

    return stderr


@pytest.fixture
def in_mount_namespace():
    """`in_mount_namespace(mounts)` is a `prefix` for a program that alone sees those mounts."""
    probe = "unshare --mount mount -t tmpfs tmpfs /dev/shm"
    if subprocess.run(probe, shell=True, capture_output=True).returncode:
        pytest.skip("needs Linux and root, to make a mount namespace")
    return lambda mounts: ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh"]
