"""The settings of `serve.start()`."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from sunglint.serve._definition.options import check_count, check_name, refuse_others

__all__ = ["HTTPOptions", "ProxyLocation"]

_UNSUPPORTED: dict[str, Any] = {"root_path": "", "middlewares": [], "num_cpus": 0} | dict.fromkeys(
    (
        *("request_timeout_s", "location", "root_url"),
        *("ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs"),
    )
)


class ProxyLocation(str, Enum):
    Disabled = "Disabled"
    HeadOnly = "HeadOnly"
    EveryNode = "EveryNode"


@dataclass(init=False)
class HTTPOptions:
    """Where the HTTP ingress listens, and what it accepts."""

    host: str
    port: int
    keep_alive_timeout_s: int
    max_request_body_bytes: int

    def __init__(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        keep_alive_timeout_s: int = 90,
        max_request_body_bytes: int = 100 * 2**20,
        **others: Any,
    ) -> None:
        refuse_others(others, "http_options", self.__dataclass_fields__, _UNSUPPORTED)
        self.host = check_name(host, "host")
        self.port = check_count(port, "port")
        self.keep_alive_timeout_s = check_count(keep_alive_timeout_s, "keep_alive_timeout_s")
        self.max_request_body_bytes = check_count(max_request_body_bytes, "max_request_body_bytes")
        if self.port > 65535:
            raise ValueError(f"port must be from 1 to 65535, not {port}.")
        if self.max_request_body_bytes > 2**30:
            raise ValueError(
                f"max_request_body_bytes must be at most {2**30} (1 GiB), "
                f"not {max_request_body_bytes}."
            )
