"""Shows workers' output and Sunglint's warnings in the driver."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from sunglint.engines.ray import internals


def show(batch: dict[str, Any]) -> None:
    """Print a batch of lines from Ray's log monitor."""
    if not str(batch["pid"]).isdigit():  # The autoscaler, or a raylet.
        internals.print_system_log(batch)
        return
    name = batch.get("actor_name") or batch.get("task_name") or "worker"
    elsewhere = "" if batch.get("ip") == batch.get("localhost") else f", ip={batch.get('ip')}"
    prefix = f"({name} pid={batch['pid']}{elsewhere})"
    _write(batch["is_err"], "".join(f"{prefix} {line}\n" for line in batch["lines"]))


def warn(text: str) -> None:
    _write(True, f"sunglint: {text}\n")


def _write(to_stderr: bool, text: str) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    # The stream may be closed, or missing, and the program must go on.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        encoding = stream.encoding or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
