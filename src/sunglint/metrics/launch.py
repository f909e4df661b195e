"""Opens a session's Prometheus endpoint. An engine calls this only if a port was asked for."""

from __future__ import annotations

import ipaddress
import os
import socket
import subprocess
import sys

from msgspec import Struct

import sunglint

HOST_VARIABLE = "SUNGLINT_METRICS_HOST"
TOKEN_VARIABLE = "SUNGLINT_METRICS_TOKEN"

_START = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from sunglint.metrics.endpoint import main; main()"
)


class Endpoint(Struct, frozen=True):
    channel: socket.socket
    """For a `Feed`. The process ends when this closes."""
    process: subprocess.Popen[bytes]
    url: str


def start_endpoint(port: int, session_name: str) -> Endpoint:
    """Listen at once, so that a scrape may come before the process is ready to answer it."""
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            with _listen(os.environ.get(HOST_VARIABLE) or "127.0.0.1", port) as listener:
                descriptors = (theirs.fileno(), listener.fileno())
                package_root = os.path.dirname(sunglint.__path__[0])
                arguments = [package_root, *map(str, descriptors), session_name]
                process = subprocess.Popen(
                    [sys.executable, "-c", _START, *arguments],
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    cwd="/",  # So that no file of the user's hides a standard module.
                    start_new_session=True,
                )
                host, port = listener.getsockname()[:2]
        except BaseException:
            ours.close()
            raise
    return Endpoint(ours, process, f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics")


def _listen(host: str, port: int) -> socket.socket:
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        raise ValueError(f"{HOST_VARIABLE} must be an IP address, not {host!r}.") from None
    if not address.is_loopback and not os.environ.get(TOKEN_VARIABLE, "").strip():
        raise ValueError(
            f"Other machines could read the metrics at {host}. Set {TOKEN_VARIABLE} to a secret "
            f"that scrapers send as a bearer token, or unset {HOST_VARIABLE}."
        )
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        return socket.create_server((str(address), port), family=family)
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise OSError(
            f"The metrics endpoint cannot listen on {host}:{port}: {why}. "
            "Choose another metrics_export_port, or 0 for any free one."
        ) from None
