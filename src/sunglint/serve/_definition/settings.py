"""The groups of settings that may be given as an object or as a dict: HTTP, logs, backpressure."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar, TypeVar

from sunglint.core.arguments import check_count, check_int
from sunglint.core.options import Check
from sunglint.core.resources import check_amount
from sunglint.core.storage.location import check_path
from sunglint.serve._definition.checks import (
    check_flag,
    check_mapping,
    check_name,
    check_period,
    check_text,
    int_between,
    one_of,
    refuse_others,
)

S = TypeVar("S", bound="Settings")

_LOG_LEVELS = ("NOTSET", "DEBUG", "INFO", "WARN", "WARNING", "ERROR", "FATAL", "CRITICAL")
_RECORD_ATTRIBUTES = (*vars(logging.makeLogRecord({})), "asctime", "message")


class ProxyLocation(str, Enum):
    """Which machines get an HTTP ingress."""

    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


class EncodingType(str, Enum):
    """Whether a log file has lines of text, or a JSON object on each line."""

    TEXT = "TEXT"
    JSON = "JSON"


def check_proxy_location(value: Any, name: str = "proxy_location") -> ProxyLocation:
    return ProxyLocation(one_of(*(each.value for each in ProxyLocation))(value, name))


def check_grpc_is_off(value: Any, name: str) -> None:
    """Files that Ray wrote have these options, but without a servicer they open no port."""
    idle = ("port", "enable_reflection", "request_timeout_s")
    refuse_others(check_mapping(value, name), name, idle, {"grpc_servicer_functions": []})


def _setting(check: Check, default: Any = None, *, secret: bool = False) -> Any:
    return field(default=default, metadata={"check": check}, repr=not secret)


@dataclass(init=False)
class Settings:
    """Checks each field as it is set. None stands for the field's default."""

    _option: ClassVar[str]
    _unsupported: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, /, **given: Any) -> None:
        names = [each.name for each in fields(self)]
        refuse_others(given, self._option, names, self._unsupported)
        for name in names:
            setattr(self, name, given.get(name))

    def __setattr__(self, name: str, value: Any) -> None:
        known = {each.name: each for each in fields(self)}
        refuse_others({name: value}, self._option, known, {})
        check = known[name].metadata["check"]
        super().__setattr__(name, known[name].default if value is None else check(value, name))

    @classmethod
    def _parse(cls: type[S], value: Any, name: str) -> S:
        if isinstance(value, cls):
            value = value.model_dump()
        if not isinstance(value, Mapping):
            raise TypeError(f"{name} must be a dict or {cls.__name__}, not {value!r}.")
        return cls(**{str(key): each for key, each in value.items()})

    def model_dump(self) -> dict[str, Any]:
        """Every setting by name, defaults included."""
        return asdict(self)


def _path(value: Any, name: str) -> str:
    """Absolute, since the process that opens it may run in another folder."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return os.path.abspath(os.path.expanduser(check_path(check_name(text, name), name)))


def _timeout(value: Any, name: str) -> float | None:
    """As in Ray, 0 means no limit."""
    return check_amount(value, name) or None


def _password(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}.")
    return value


@dataclass(init=False)
class HTTPOptions(Settings):
    """Where the HTTP ingress listens, and what it accepts."""

    _option = "http_options"
    _unsupported: ClassVar = {"middlewares": [], "num_cpus": 0, "location": None, "root_url": ""}

    host: str = _setting(check_name, "127.0.0.1")
    port: int = _setting(int_between(1, 65535), 8000)
    root_path: str = _setting(check_text, "")
    request_timeout_s: float | None = _setting(_timeout)
    keep_alive_timeout_s: int = _setting(check_count, 90)
    ssl_keyfile: str | None = _setting(_path)
    ssl_certfile: str | None = _setting(_path)
    ssl_keyfile_password: str | None = _setting(_password, secret=True)
    ssl_ca_certs: str | None = _setting(_path)
    max_request_body_bytes: int = _setting(int_between(1, 2**30), 100 * 2**20)
    max_request_header_bytes: int = _setting(int_between(2**10, 2**24), 2**18)
    request_header_timeout_s: float = _setting(check_period, 60.0)
    """How long a client may take over a request's line and headers."""
    request_body_timeout_s: float = _setting(check_period, 60.0)
    """How long a client may pause within a request's body."""
    min_request_body_bytes_per_s: int = _setting(int_between(1, 2**30), 2**10)
    """A body may fall behind this rate by `request_body_timeout_s`."""
    response_write_timeout_s: float = _setting(check_period, 300.0)
    """How long a client may leave a reply unread."""

    def __init__(self, /, **given: Any) -> None:
        if given.get("host", "") is None:
            raise ValueError('host needs an address. For no HTTP, use proxy_location="Disabled".')
        super().__init__(**given)
        if (self.ssl_keyfile is None) != (self.ssl_certfile is None):
            raise ValueError("HTTPS needs both ssl_keyfile and ssl_certfile, and one is missing.")
        if self.ssl_certfile is None and (self.ssl_ca_certs or self.ssl_keyfile_password):
            raise ValueError(
                "ssl_ca_certs and ssl_keyfile_password need ssl_keyfile and ssl_certfile."
            )


def _log_level(value: Any, name: str) -> str:
    level = logging.getLevelName(value) if type(value) is int else value
    return str(one_of(*_LOG_LEVELS)(level.upper() if isinstance(level, str) else level, name))


def _record_attributes(value: Any, name: str) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a list, not {value!r}.")
    check = one_of(*_RECORD_ATTRIBUTES)
    return tuple(dict.fromkeys(check(each, "log record attribute") for each in value))


@dataclass(init=False)
class LoggingConfig(Settings):
    """How replicas and the ingress log."""

    _option = "logging_config"

    encoding: str = _setting(one_of("TEXT", "JSON"), "TEXT")
    log_level: str = _setting(_log_level, "INFO")
    logs_dir: str | None = _setting(_path)
    enable_access_log: bool = _setting(check_flag, True)
    additional_log_standard_attrs: tuple[str, ...] = _setting(_record_attributes, ())


def _status_code(value: Any, name: str) -> int:
    if check_int(value, name) not in (429, 503):
        raise ValueError(f"{name} must be 503 or 429, not {value}.")
    return int(value)


@dataclass(init=False)
class BackpressureConfig(Settings):
    """The HTTP answer to a request beyond `max_queued_requests`."""

    _option = "backpressure_config"

    status_code: int = _setting(_status_code, 503)
    retry_after_s: float | None = _setting(check_amount)
