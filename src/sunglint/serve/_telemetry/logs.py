"""Sends the `ray.serve` and `sunglint.serve` loggers of a Serve process to a file and to stderr."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import time

from sunglint.core import session
from sunglint.serve._definition.settings import LoggingConfig
from sunglint.serve._ids import ReplicaID
from sunglint.serve._routing.request_context import current_request
from sunglint.serve._telemetry.log_file import LogFile
from sunglint.serve._telemetry.log_lines import Access, JsonLines, TextLines

_LOGGERS = ("ray.serve", "sunglint.serve")
_SHOWN_EACH_SECOND = 10
"""Access lines on stderr. It goes to a terminal and to the history, which a load would flood."""


def configure(config: LoggingConfig | None, component: str, name: str | ReplicaID) -> Log:
    """Replace this process's log. `component` is "replica", "proxy" or "controller"."""
    config = config or LoggingConfig()
    log = Log(config, component, name)
    for logger in map(logging.getLogger, _LOGGERS):
        for old in [each for each in logger.handlers if isinstance(each, Log)]:
            logger.removeHandler(old)
            old.close()
        logger.addHandler(log)
        logger.setLevel(config.log_level)
        logger.propagate = False
    return log


class Log(logging.Handler):
    def __init__(self, config: LoggingConfig, component: str, name: str | ReplicaID) -> None:
        super().__init__()
        self.takes_accesses = config.enable_access_log
        source = _source(component, name)
        attributes = config.additional_log_standard_attrs
        self._text = TextLines(source, attributes)
        self._encoding = JsonLines(source, attributes) if config.encoding == "JSON" else self._text
        self._file = _open(config.logs_dir, component, source)
        self._shows_accesses = component == "replica"
        self._second = 0
        self._room = 0
        self._has_said_where = False

    def emit(self, record: logging.LogRecord) -> None:
        request = current_request.get()
        context = (request.request_id, request.route) if request else ("", "")
        try:
            self._file.write(self._encoding.record(record, *context))
            if getattr(record, "log_to_stderr", True):
                _show([self._text.record(record, *context)])
        except Exception:
            self.handleError(record)

    def write_accesses(self, accesses: list[Access]) -> None:
        # Users also silence them by raising the logger's level.
        is_wanted = self.takes_accesses and logging.getLogger(_LOGGERS[0]).isEnabledFor(
            logging.INFO
        )
        if not (accesses and is_wanted):
            return
        clock_offset = time.time() - time.perf_counter()
        self._file.write("\n".join(self._encoding.accesses(accesses, clock_offset)))
        if self._shows_accesses:
            self._show_some(accesses, clock_offset)

    def close(self) -> None:
        super().close()
        with contextlib.suppress(AttributeError):  # Its file could not be opened.
            self._file.close()

    def _show_some(self, accesses: list[Access], clock_offset: float) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._room = second, _SHOWN_EACH_SECOND
        lines = self._text.accesses(accesses[: self._room], clock_offset)
        self._room -= len(lines)
        if len(lines) < len(accesses) and not self._has_said_where:
            self._has_said_where = True
            lines.append(
                f"Only {_SHOWN_EACH_SECOND} requests a second are shown here. "
                f"All are in {self._file.baseFilename}"
            )
        _show(lines)


def _source(component: str, name: str | ReplicaID) -> dict[str, str]:
    if isinstance(name, str):
        return {"component_name": component, "component_id": name}
    deployment = name.deployment_id
    return name._tags() | {
        "component_name": f"{deployment.app_name}_{deployment.name}",
        "component_id": name.unique_id,
    }


def _open(chosen: str | None, component: str, source: dict[str, str]) -> LogFile:
    folder = chosen or os.path.join(session.engine().session.temp_dir, "logs", "serve")
    # Names are the user's, and may hold a slash or be longer than a file's name can be.
    parts = dict.fromkeys(
        [component, source["component_name"][:100], source["component_id"][-100:]]
    )
    name = re.sub(r"[^-\w.]", "_", "_".join(parts), flags=re.ASCII)
    try:
        return LogFile(os.path.abspath(os.path.join(folder, f"{name}.log")), is_ours=not chosen)
    except OSError as error:
        raise OSError(
            f"Serve cannot write its logs to {folder!r}: {error.strerror}. Set logs_dir in "
            "logging_config to a folder that can be written to on every node."
        ) from None


def _show(lines: list[str]) -> None:
    if lines:
        with contextlib.suppress(OSError, ValueError):
            sys.stderr.write("\n".join(lines) + "\n")
            sys.stderr.flush()
