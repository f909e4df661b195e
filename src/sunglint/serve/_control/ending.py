"""Ending Serve in good order: when asked, and when the program that holds its session ends."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from sunglint.core import session
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.engine import Engine
from sunglint.core.objects import get, wait
from sunglint.exceptions import RayActorError, RayError
from sunglint.serve._control.launch import find_controller
from sunglint.serve._control.wards import SESSION_ENDING

logger = logging.getLogger("sunglint.serve")

_PROGRESS_S = 10.0

_held: tuple[int, Engine] | None = None
"""This process's id and its session, once Serve has run in a session that ends with it."""


def stop_serve(controller: ActorHandle[Any]) -> None:
    """Delete every application, close the ports, and end the controller. Requests finish first."""
    # A program that blocks on Serve ends its session as soon as Serve has stopped.
    with contextlib.suppress(*SESSION_ENDING):
        _close_and_kill(controller)


def _close_and_kill(controller: ActorHandle[Any]) -> None:
    try:
        closed = controller.close.remote()
        while not wait([closed], timeout=_PROGRESS_S)[0]:
            logger.warning("Serve is shutting down, and waits for requests to finish.")
        get(closed)
    except RayActorError:
        pass  # Another process was shutting it down too.
    finally:
        dead = controller.until_killed.options(max_task_retries=0).remote()
        kill(controller)
    with contextlib.suppress(RayActorError):
        get(dead)


def wait_until_stopped(controller: ActorHandle[Any]) -> bool:
    """Return False once Serve has been stopped from elsewhere, or True on Ctrl-C or SIGTERM."""
    try:
        with _sigterm_as_interrupt(), contextlib.suppress(RayActorError):
            get(controller.until_dead.remote())
    except KeyboardInterrupt:
        return True
    except SystemExit:  # From the program's own handler of SIGTERM, or from Ray's.
        stop_serve(controller)
        raise
    return False


def stop_serve_before_session(engine: Engine) -> None:
    """If the session ends with this process, let Serve's requests finish before it does."""
    global _held
    if engine.session.ends_with_this_process and _held != (os.getpid(), engine):
        _held = os.getpid(), engine
        session.before_shutdown(_stop_if_held)
        if _on_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _on_sigterm)


def _stop_if_held() -> None:
    if (engine := session.current) is not None and _held == (os.getpid(), engine):
        with contextlib.suppress(RayError):  # The session has ended already.
            if (controller := find_controller(engine)) is not None:
                stop_serve(controller)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    """The process still dies of the signal, only later. A second one ends it at once."""

    def stop_and_die() -> None:
        try:
            _stop_if_held()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=stop_and_die, name="serve-sigterm", daemon=True).start()


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGTERM)
    if not _on_main_thread() or previous not in (signal.SIG_DFL, _on_sigterm):
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
