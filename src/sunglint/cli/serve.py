"""`sunglint serve`: Ray Serve's commands, with their flags."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from sunglint.cli.errors import BAD_USAGE, FAILED, CommandError
from sunglint.cli.output import Format, note, printable, show_value
from sunglint.cli.serve_explain import explain
from sunglint.cli.serve_replay import replay
from sunglint.cli.serve_sessions import (
    AddressOption,
    alias_ray_if_embedded,
    join_lasting,
    join_serving,
)
from sunglint.cli.serve_targets import (
    AppDirOption,
    HttpHostOption,
    HttpPortOption,
    Target,
    existing_folder,
    given,
    taking_target,
)
from sunglint.core.spelling import suggestion

serve = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    help="Serve applications over HTTP.\n\nExample: sunglint serve run main:app --reload",
)

_Only = Annotated[str | None, typer.Option("--name", "-n", help="This application only.")]


@serve.command()
@taking_target
def run(
    target: Target,
    address: AddressOption = None,
    metrics_export_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve Prometheus metrics here.")
    ] = None,
    blocking: Annotated[
        bool, typer.Option("--blocking/--non-blocking", help="Stay, or return once it is running.")
    ] = True,
    reload: Annotated[
        bool, typer.Option("--reload", "-r", help="Redeploy when a .py file or the config changes.")
    ] = False,
) -> None:
    """Serve until Ctrl-C or SIGTERM.

    Either lets the accepted requests finish.

    \b
    Examples:
      sunglint serve run main:app --reload
      sunglint serve run main:build_app model=small
      sunglint serve run serve.yaml
    """
    from sunglint.cli import serve_foreground

    if reload and not blocking:
        raise CommandError("--reload has to stay running, so drop --non-blocking.", BAD_USAGE)
    alias_ray_if_embedded(address)
    with _reported(BAD_USAGE):
        checked = target.read()
    with _reported():
        if blocking:
            serve_foreground.serve(target, checked, address, metrics_export_port, reload=reload)
        else:
            join_lasting(address, metrics_export_port)
            serve_foreground.deploy(target, checked, prune=target.is_file)


@serve.command()
@taking_target
def deploy(
    target: Target,
    address: AddressOption = None,
) -> None:
    """Deploy to a running session or cluster.

    It returns once it serves. Applications that an earlier deploy had and this one lacks are
    deleted.

    Example: sunglint start && sunglint serve deploy serve.yaml
    """
    from sunglint.cli import serve_foreground

    alias_ray_if_embedded(address)
    with _reported(BAD_USAGE):
        checked = target.read()
    join_lasting(address)
    with _reported():
        serve_foreground.deploy(target, checked, prune=True)


@serve.command()
def status(
    name: _Only = None,
    address: AddressOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="JSON in place of YAML.")] = False,
) -> None:
    """Show the state of ingresses, applications and deployments.

    Example: sunglint serve status --name default
    """
    import sunglint.serve

    _join(address)
    overview = json.loads(json.dumps(dataclasses.asdict(sunglint.serve.status())))
    if name is not None:
        overview = _named(name, overview["applications"], "application")
    show_value(overview, Format.json if as_json else Format.yaml)


@serve.command()
def config(name: _Only = None, address: AddressOption = None) -> None:
    """Show the config that each application was deployed from.

    Example: sunglint serve config --name default
    """
    from sunglint.serve._deploying import configs

    _join(address)
    entries = configs()
    if name is not None:
        entries = {name: _named(name, entries, "config of an application")}
    for index, entry in enumerate(entries.values()):
        print("---\n" if index else "", end="")
        show_value(entry, Format.yaml)
    if not entries:
        note("No running application was deployed from a config.")


@serve.command()
def build(
    import_paths: Annotated[list[str], typer.Argument(help="Applications, such as main:app.")],
    app_dir: AppDirOption = ".",
    output_path: Annotated[
        str | None, typer.Option("--output-path", "-o", help="Default: standard output.")
    ] = None,
) -> None:
    """Write a config with the options that the code sets.

    Example: sunglint serve build main:app -o serve.yaml
    """
    import yaml

    from sunglint.serve._files.generating import generate_config

    alias_ray_if_embedded(None)
    sys.path.insert(0, existing_folder(app_dir))
    with _reported(), contextlib.redirect_stdout(sys.stderr):
        text = yaml.safe_dump(generate_config(import_paths), sort_keys=False)
    if output_path is None:
        print(text, end="")
    else:
        with open(output_path, "w", encoding="utf-8") as file:
            file.write(text)


@serve.command()
def start(
    http_host: HttpHostOption = None,
    http_port: HttpPortOption = None,
    proxy_location: Annotated[
        str | None, typer.Option(help="EveryNode (the default), HeadOnly or Disabled.")
    ] = None,
    address: AddressOption = None,
    grpc_port: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start Serve, with no application, in a session or cluster.

    Example: sunglint start && sunglint serve start --http-port 9000
    """
    import sunglint.serve
    from sunglint.serve._definition.settings import check_proxy_location

    if proxy_location is not None:
        with _reported(BAD_USAGE):
            check_proxy_location(proxy_location, "--proxy-location")
    if grpc_port is not None:
        raise CommandError("Sunglint does not support gRPC, and so no --grpc-port.", BAD_USAGE)
    join_lasting(address)
    sunglint.serve.start(proxy_location, given(host=http_host, port=http_port) or None)
    print("Serve is running.")


@serve.command()
def scale(
    application: Annotated[str, typer.Argument(help="The application's name.")],
    deployment: Annotated[str, typer.Argument(help="The deployment's name.")],
    count: Annotated[int, typer.Argument(min=0, help="How many replicas it should have.")],
    address: AddressOption = None,
) -> None:
    """Resize a deployment.

    Its application needs external_scaler_enabled.

    Example: sunglint serve scale default Model 4
    """
    from sunglint.serve import _deploying

    _join(address)
    _deploying.scale(application, deployment, count)
    print(printable(f"{deployment} is moving to {count} replica{'s' * (count != 1)}."))


@serve.command()
def shutdown(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    address: AddressOption = None,
) -> None:
    """Delete every application and stop Serve. Accepted requests finish first.

    Example: sunglint serve shutdown --yes
    """
    import sunglint.serve

    if not join_serving(address):
        print("Serve is not running.")
        return
    if not yes:
        names = ", ".join(sunglint.serve.status().applications) or "none"
        typer.confirm(printable(f"Stop Serve and its applications ({names})?"), abort=True)
    sunglint.serve.shutdown()
    print("Serve has stopped.")


serve.command()(explain)
serve.command()(replay)


def _join(address: str | None) -> None:
    if not join_serving(address):
        raise CommandError("Serve is not running. Start it with `sunglint serve run`.")


def _named(name: str, among: dict[str, Any], noun: str) -> Any:
    if name not in among:
        hint = suggestion(name, among) if among else ""
        raise CommandError(printable(f"There is no {noun} named {name!r}. {hint}".strip()))
    return among[name]


@contextlib.contextmanager
def _reported(exit_code: int = FAILED) -> Iterator[None]:
    """These are how Serve refuses an application, so they need no traceback."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        raise CommandError(printable(str(error)), exit_code) from None
