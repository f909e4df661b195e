"""The two encodings of a log line. Pure.

A record starts in the first column and nothing else does, so no text in a message, a path or a
request id can pass for a record.
"""

from __future__ import annotations

import functools
import json
import logging
import re
import time
from collections.abc import Iterable, Mapping
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

Access = tuple[float, float, str, str, str, str, int | str]
"""Start and end by `perf_counter`, request id, route, method, path or method name, and status.

A plain tuple, because each request makes one.
"""

_LONGEST_FIELD = 1000
_UNSAFE_IN_MESSAGE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_OWN_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "log_to_stderr"}
_tracebacks = logging.Formatter()


class TextLines:
    """`INFO 2026-01-02 03:04:05,678 app_Model 1a2b3c REQUEST_ID /route -- message`"""

    def __init__(self, source: Mapping[str, str], attributes: Iterable[str]) -> None:
        self._source = f"{_word(source['component_name'])} {_word(source['component_id'])}"
        self._attributes = tuple(attributes)

    def record(self, record: logging.LogRecord, request_id: str, route: str) -> str:
        parts = [record.levelname, _stamp(record.created), self._source]
        if request_id:
            parts += _word(request_id), _word(route)
        parts += (f"{name}={_word(str(getattr(record, name, '')))}" for name in self._attributes)
        text = "\n".join([record.getMessage(), *_details(record).values()])
        text = _UNSAFE_IN_MESSAGE.sub(lambda found: ascii(found[0])[1:-1], text)
        return " ".join([*parts, "--", text.rstrip("\n").replace("\n", "\n    ")])

    def accesses(self, accesses: Iterable[Access], clock_offset: float) -> list[str]:
        source = self._source
        return [
            f"INFO {_stamp(end + clock_offset)} {source} {_word(request_id)} {_word(route)} -- "
            f"{_word(method)} {_word(target)} {status} {(end - start) * 1000:.1f}ms"
            for start, end, request_id, route, method, target, status in accesses
        ]


class JsonLines:
    def __init__(self, source: Mapping[str, str], attributes: Iterable[str]) -> None:
        self._source = source
        self._attributes = tuple(attributes)

    def record(self, record: logging.LogRecord, request_id: str, route: str) -> str:
        extra = {key: value for key, value in vars(record).items() if key not in _OWN_ATTRIBUTES}
        if isinstance(extra.get("ray_serve_extra_fields"), dict):
            extra |= extra.pop("ray_serve_extra_fields")
        fields: dict[str, Any] = {name: getattr(record, name, None) for name in self._attributes}
        fields |= {"asctime": _stamp(record.created), "levelname": record.levelname}
        fields |= {"message": record.getMessage(), **_details(record), **self._source}
        fields |= {"filename": record.filename, "lineno": record.lineno}
        if request_id:
            fields |= {"request_id": request_id[:_LONGEST_FIELD], "route": route}
        try:
            return json.dumps(extra | fields, default=str, allow_nan=False)
        except (TypeError, ValueError):
            # An odd extra must not cost the line.
            return json.dumps({str(key): repr(extra[key]) for key in extra} | fields, default=str)

    def accesses(self, accesses: Iterable[Access], clock_offset: float) -> list[str]:
        source = json.dumps(self._source)[1:-1]
        lines = []
        for start, end, request_id, route, method, target, status in accesses:
            message = f"{_word(method)} {_word(target)} {status} {(end - start) * 1000:.1f}ms"
            lines.append(
                f'{{"asctime": "{_stamp(end + clock_offset)}", "levelname": "INFO", '
                f'"message": {_quoted(message)}, {source}, '
                f'"request_id": {_quoted(request_id[:_LONGEST_FIELD])}, "route": {_quoted(route)}}}'
            )
        return lines


def _details(record: logging.LogRecord) -> dict[str, str]:
    details = {}
    if record.exc_info:
        details["exc_text"] = _tracebacks.formatException(record.exc_info)
    if record.stack_info:
        details["stack_info"] = record.stack_info
    return details


def _word(text: str) -> str:
    """One field of a line, with no space or control character in it."""
    if text.isprintable() and " " not in text and len(text) <= _LONGEST_FIELD:
        return text or "-"
    return ascii(text[:_LONGEST_FIELD])[1:-1].replace(" ", "\\x20")


def _stamp(at: float) -> str:
    return _stamp_ms(int(at * 1000))


@functools.lru_cache(maxsize=1)
def _stamp_ms(milliseconds: int) -> str:
    seconds, rest = divmod(milliseconds, 1000)
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(seconds))},{rest:03}"
