"""What each kind of process is told when it starts, and how to start one in a new interpreter."""

from __future__ import annotations

import marshal
import os
import subprocess
import sys
from typing import Any

from msgspec import Struct, msgpack

from sunglint.core.specs import Environment, NodeSpec
from sunglint.engines.embedded import wire

# Unlike `multiprocessing`, this never runs the program's `__main__` again.
_BOOTSTRAP = (
    "import gc,marshal,sys;gc.disable();sys.path[:],start=marshal.load(sys.stdin.buffer);"
    "from sunglint.engines.embedded.entry import main;main(start)"
)


class NodeStart(Struct, tag=True):
    head: NodeSpec
    can_grow: bool
    persistent: bool
    """It outlives the client that started it."""
    temp_dir: str | None
    registry: str
    metrics_port: int | None


class Setting(Struct, frozen=True):
    """The surroundings of a process that runs or imports the user's code."""

    variables: tuple[tuple[str, str], ...]
    cwd: bytes
    sys_path: tuple[bytes, ...]


class ServerStart(Struct, tag=True):
    """A fork server. With `preload`, it is a template."""

    leftovers: tuple[str, ...] = ()
    """What to delete once the node has gone."""
    preload: tuple[str, ...] = ()
    setting: Setting | None = None


class WorkerStart(Struct, tag=True):
    welcome: wire.Welcome
    setting: Setting
    environment: Environment
    gpu_ids: tuple[str, ...]
    needs_exec: bool


class WriterStart(Struct, tag=True):
    session_name: str


Start = NodeStart | ServerStart | WorkerStart | WriterStart


def can_fork() -> bool:
    """System libraries on macOS do not survive a fork."""
    mode = os.environ.get("SUNGLINT_WORKER_START") or (
        "fork" if sys.platform == "linux" else "exec"
    )
    if mode not in ("fork", "exec"):
        raise ValueError(f'SUNGLINT_WORKER_START must be "fork" or "exec", not {mode!r}.')
    return mode == "fork"


def execute(start: Start, descriptors: list[int], **options: Any) -> subprocess.Popen[bytes]:
    """Start a process in a session of its own, so that a terminal's Ctrl-C does not reach it."""
    role = type(start).__name__.removesuffix("Start").lower()
    process = subprocess.Popen(
        [sys.executable, "-u", "-c", _BOOTSTRAP, f"sunglint-{role}"],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        start_new_session=True,
        **options,
    )
    assert process.stdin is not None
    with process.stdin as pipe:
        path = [os.path.join(options.get("cwd", ""), entry) for entry in sys.path]
        pipe.write(marshal.dumps((path, msgpack.encode((start, descriptors)))))
    return process


def disown(process: subprocess.Popen[bytes]) -> int:
    """Return the pid of a process that something other than its `Popen` will wait for."""
    process.returncode = 0
    return process.pid


def decode(data: bytes) -> tuple[Start, list[int]]:
    return msgpack.decode(data, type=tuple[Start, list[int]])


def apply(setting: Setting) -> None:
    os.environ.update(setting.variables)
    sys.path[:] = map(os.fsdecode, setting.sys_path)
    os.chdir(setting.cwd)
