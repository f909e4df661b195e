"""Train's `fit`, and ways to run the examples as a user does."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.ports import reserve_port
from tests.test_examples import EXAMPLES, processes_with
from tests.train.conftest import fit

__all__ = ["fit"]


class Terminal:
    """Runs Python in the examples' folder, with a home that no other test's session is in."""

    def __init__(self, folder, stack):
        self.home = str(folder / "home")
        self._folder, self._stack = folder, stack
        self._options = {"cwd": EXAMPLES, "env": os.environ | {"SUNGLINT_HOME": self.home}}

    def run(self, *arguments, status=0):
        ended = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, **self._options
        )
        assert ended.returncode == status, ended.stderr
        return ended

    def launch(self, *arguments):
        """Start a program. Its `said()` is its output so far, and fails if it has ended."""
        with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".log", delete=False) as log:
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)

        def said():
            has_ended, text = process.poll() is not None, Path(log.name).read_text()
            assert not has_ended, text
            return text

        process.said, process.log = said, Path(log.name)
        return process

    def serve(self, *arguments):
        """Start `sunglint serve run` on a free port. Return it, and an HTTP client for the port."""
        port = str(reserve_port())
        process = self.launch("-m", "sunglint", "serve", "run", *arguments, "--http-port", port)
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=240, trust_env=False)
        return process, self._stack.enter_context(client)

    def ask_serve(self, *arguments):
        """The output of a `sunglint serve` command that prints JSON."""
        return json.loads(self.run("-m", "sunglint", "serve", *arguments).stdout)

    def processes(self):
        return processes_with("SUNGLINT_HOME", self.home)


@pytest.fixture
def terminal(tmp_path, eventually):
    """A Terminal. Whatever it has started ends with the test."""
    with contextlib.ExitStack() as stack:
        yield (terminal := Terminal(tmp_path, stack))
    eventually(lambda: not terminal.processes())
