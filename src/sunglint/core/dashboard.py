"""Starts the dashboard's process, without importing the dashboard."""

from __future__ import annotations

import json
import os
import secrets
import socket
import subprocess
import sys
import urllib.parse

import sunglint
from sunglint.core.extras import require_extra
from sunglint.history.home import state_dir

_HOST = "127.0.0.1"
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from sunglint.dashboard._server.process import main; main()"
)


class Dashboard:
    """It listens from `bind` on, so a request may come before the process can answer it."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._process: subprocess.Popen[bytes] | None = None
        self.token = secrets.token_urlsafe(32)
        self.origin = f"http://{_HOST}:{listener.getsockname()[1]}"
        self.url = f"{self.origin}/?token={self.token}"

    @classmethod
    def bind(cls, host: str | None = None, port: int | None = None) -> Dashboard:
        """Take `port`, or a free one. All that can be refused is refused here."""
        if host not in (None, _HOST, "localhost"):
            raise ValueError(
                f"The dashboard listens on {_HOST} only, not on {host!r}. Leave dashboard_host "
                "out, and reach it from another machine with ssh -L or kubectl port-forward."
            )
        if port is not None and (type(port) is not int or not 0 <= port <= 65535):
            raise ValueError(f"dashboard_port must be a number from 0 to 65535, not {port!r}.")
        require_extra("dashboard", "starlette", "uvicorn", "plotly")
        try:
            return cls(socket.create_server((_HOST, port or 0)))
        except OSError as error:
            raise OSError(
                f"The dashboard cannot listen on {_HOST}:{port or 0}: "
                f"{os.strerror(error.errno or 0)}. Choose another port, or 0 for any free one."
            ) from None

    def start(self, session: str | None) -> None:
        """Serve every session. The link opens at `session`, a name or an absolute folder."""
        with self._listener as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, os.path.dirname(sunglint.__path__[0])],
                pass_fds=[listener.fileno()],
                bufsize=0,
                stdin=subprocess.PIPE,  # The process ends when this closes.
                stdout=subprocess.DEVNULL,
                cwd="/",  # So that no file of the user's hides a standard module.
                env={**os.environ, "SUNGLINT_HOME": state_dir()},
                start_new_session=True,
            )
            settings = {"listener": listener.fileno(), "token": self.token, "session": session}
        # Other users can read a process's arguments, but not its input.
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(settings).encode() + b"\n")
        if session is not None:
            name = urllib.parse.quote(os.path.basename(session), "", errors="backslashreplace")
            self.url += f"#/sessions/{name}"

    def wait(self) -> int:
        """Return the process's exit status, once it has ended."""
        assert self._process is not None
        return self._process.wait()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()  # It holds nothing that could be lost.
            self._process.wait()
        self.let_go()

    def let_go(self) -> None:
        """Close this process's descriptors. In a fork, they would keep the dashboard alive."""
        self._listener.close()
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
