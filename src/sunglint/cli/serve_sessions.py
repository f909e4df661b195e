"""Which session a `sunglint serve` command works on, and how it joins it."""

from __future__ import annotations

from typing import Annotated

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.output import note
from sunglint.core import ray_alias, session
from sunglint.exceptions import RayError

AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address",
        "-a",
        help="A session's sunglint:// address, or a Ray cluster's HOST:PORT. "
        "Default: RAY_ADDRESS, or else a session on this machine.",
    ),
]


def alias_ray_if_embedded(address: str | None) -> None:
    """Let files that were written for Ray load unchanged, where no real Ray is needed."""
    _refuse_dashboard(address)
    if session.choose_engine(None, address) == "embedded":
        ray_alias.activate()


def join_serving(address: str | None) -> bool:
    """Join the session in which Serve runs. Return whether there is one."""
    if _is_named(address):
        session.init(address or "auto")
        return _serve_runs()
    serving = _addresses_of_serve()
    if len(serving) > 1:
        raise CommandError(
            "Serve is running in several sessions. Choose one with:"
            + "".join(f"\n  --address {each}" for each in serving),
            BAD_USAGE,
        )
    if serving:
        session.init(serving[0])
    return bool(serving)


def join_lasting(address: str | None, metrics_port: int | None = None) -> None:
    """Join a session that goes on after this command."""
    from sunglint.engines.embedded import registry

    if metrics_port is not None or address == "local":
        raise CommandError(
            "This command joins a session and starts none. Start one first, with "
            "`sunglint start [--metrics-export-port PORT]`.",
            BAD_USAGE,
        )
    if _is_named(address) or any(each.persistent for each in registry.running()):
        session.init(address or "auto")
    elif not join_serving(address):
        raise CommandError(
            "No session is running that would outlive this command. Run `sunglint start` first, "
            "or give a Ray cluster's --address, or serve in the foreground with "
            "`sunglint serve run`."
        )


def _is_named(address: str | None) -> bool:
    _refuse_dashboard(address)
    return address not in (None, "auto") or session.choose_engine(None, address) == "ray"


def _refuse_dashboard(address: str | None) -> None:
    if address is not None and address.startswith(("http://", "https://")):
        raise CommandError(
            f"{address} looks like Ray's dashboard. Sunglint joins the cluster itself: run this on "
            "one of its nodes, with the address of `ray start`, such as --address HOST:6379.",
            BAD_USAGE,
        )


def _addresses_of_serve() -> list[str]:
    from sunglint.engines.embedded import registry

    serving = []
    for listing in registry.running():
        try:
            with session.init(listing.address, log_to_driver=False):
                if _serve_runs():
                    serving.append(listing.address)
        except ConnectionError:
            continue  # It was killed, and left its listing behind.
        except RayError as error:
            note(f"The session {listing.name} did not answer. {error}")
    return serving


def _serve_runs() -> bool:
    from sunglint.serve._routing.client import connect

    return connect(start=False) is not None
