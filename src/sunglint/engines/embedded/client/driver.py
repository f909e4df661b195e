"""The engine in the user's own program."""

from __future__ import annotations

import os
import shlex
import sys
import threading

from msgspec import structs

from sunglint.core import console
from sunglint.core.engine import SessionConfig
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.client.engine import EmbeddedEngine
from sunglint.engines.embedded.launcher import Link, working_directory


class DriverEngine(EmbeddedEngine):
    def __init__(self, link: Link, config: SessionConfig) -> None:
        super().__init__(link.channel)
        self._handlers[wire.Output] = _show_output
        self._handlers[wire.Notice] = _show_notice
        cwd = working_directory()
        job = wire.JobContext(
            entrypoint=shlex.join(getattr(sys, "argv", [])).encode(errors="replace").decode(),
            cwd=os.fsencode(cwd),
            sys_path=tuple(
                os.fsencode(os.path.normpath(os.path.join(cwd, entry))) for entry in sys.path
            ),
            namespace=config.namespace or os.urandom(16).hex(),
            environment=config.environment,
            log_to_driver=config.log_to_driver,
        )
        self._join(link, job)
        self._begin(self.welcome)
        self.session = structs.replace(self.session, ends_with_this_process=bool(link.process))

    def shutdown(self) -> None:
        try:
            self._leave(_uncaught_error())
        finally:
            self.table.stop()
            self._await_futures()


def _uncaught_error() -> str | None:
    """What the program is dying of, if it is."""
    error = getattr(sys, "last_value", None)
    if error is None or threading.main_thread().is_alive() or hasattr(sys, "ps1"):
        return None
    return f"Its driver raised {type(error).__name__}."


def _show_output(output: wire.Output) -> None:
    lines = output.data.decode(errors="replace").removesuffix("\n").split("\n")
    console.write("".join(f"({output.source}) {line}\n" for line in lines), output.is_stderr)


def _show_notice(notice: wire.Notice) -> None:
    if not (notice.unhandled_error and os.environ.get("RAY_IGNORE_UNHANDLED_ERRORS") == "1"):
        console.write(f"sunglint: {notice.text.rstrip()}\n")
