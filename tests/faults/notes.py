"""One file of lines, in which the user's code says what it did. A line outlasts a SIGKILL."""

import contextlib
import json
import os
import time

import psutil

VARIABLE = "SUNGLINT_TEST_NOTES"


def note(kind, **fields):
    line = json.dumps({"kind": kind, "pid": os.getpid(), "at": time.monotonic(), **fields})
    with open(os.environ[VARIABLE], "ab", buffering=0) as file:
        file.write(f"\n{line}\n".encode())


def take_role(role):
    note("role", role=role, born=psutil.Process().create_time())


@contextlib.contextmanager
def in_role(role):
    """For a task, whose worker goes on to other work."""
    take_role(role)
    try:
        yield
    finally:
        note("role", role=None)


class Reader:
    def __init__(self, path):
        self._path, self._offset = path, 0
        path.touch()

    def news(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        # A kill can cut a line that spans two pages. The next line starts with a newline.
        return [json.loads(line) for line in whole.splitlines() if line.endswith(b"}")]
