"""`sunglint dashboard`."""

from __future__ import annotations

import contextlib
import html
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sunglint.cli.errors import CommandError
from sunglint.cli.history_options import reading, session_names
from sunglint.cli.output import note
from sunglint.core.dashboard import Dashboard
from sunglint.history import folders


def dashboard(
    session: Annotated[
        str | None,
        typer.Argument(
            help="The session to open: a name, address or folder. By default the live session, "
            "else the last one.",
            autocompletion=session_names,
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 0,
    in_browser: Annotated[bool, typer.Option("--open", help="Open it in a browser.")] = False,
) -> None:
    """Show live and past sessions in a browser, until Ctrl-C.

    Example: sunglint dashboard --port 8265 --open
    """
    folder = _folder(session)
    server = Dashboard.bind(port=port)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        server.start(folder)
        print(server.url, flush=True)
        note("Whoever has this link, on this machine, can read your sessions. Ctrl-C stops it.")
        if in_browser:
            stack.enter_context(_opened_in_browser(server.url))
        raise CommandError(f"The dashboard's process ended, with status {server.wait()}.")


def _folder(session: str | None) -> str | None:
    from sunglint.history.sessions import find_folder

    if session is None:
        return find_folder(None) if folders.session_folders() else None
    with reading(session, timeout=30) as history:
        return history.folder


@contextlib.contextmanager
def _opened_in_browser(url: str) -> Iterator[None]:
    """Through a private file, because other users could read the link in a browser's arguments."""
    with tempfile.TemporaryDirectory(prefix="sunglint-dashboard-") as folder:
        page = Path(folder, "open.html")
        page.write_text(f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">')
        # Some browsers return only when they are closed.
        threading.Thread(target=_open, args=[page], daemon=True).start()
        yield


def _open(page: Path) -> None:
    if not webbrowser.open(page.as_uri()):
        note("No browser could be started. Open the link yourself.")
