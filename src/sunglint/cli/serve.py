"""`sunglint serve`: Ray Serve's commands, with their flags."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.output import Format, note, printable, show_value
from sunglint.cli.serve_explain import explain
from sunglint.cli.serve_replay import replay
from sunglint.cli.serve_sessions import (
    AddressOption,
    alias_ray_if_embedded,
    join_lasting,
    join_serving,
)
from sunglint.cli.serve_targets import Target, existing_folder, given
from sunglint.core.spelling import suggestion

serve = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    help="Serve applications over HTTP.\n\nExample: sunglint serve run main:app --reload",
)

_Path = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG_OR_IMPORT_PATH",
        help="A YAML file, or an application or its builder, such as main:app.",
    ),
]
_Arguments = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The builder's args.")
]
_AppDir = Annotated[str, typer.Option("--app-dir", "-d", help="The folder to import from.")]
_Name = Annotated[str | None, typer.Option(help='The application\'s name. Default: "default".')]
_RoutePrefix = Annotated[str | None, typer.Option(help='Default: "/".')]
_RuntimeEnv = Annotated[str | None, typer.Option(help="A YAML file that holds a runtime_env.")]
_RuntimeEnvJson = Annotated[str | None, typer.Option(help="A runtime_env, as JSON.")]
_WorkingDir = Annotated[str | None, typer.Option(help="The runtime_env's working_dir.")]
_HttpHost = Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")]
_HttpPort = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 8000.")]
_Only = Annotated[str | None, typer.Option("--name", "-n", help="This application only.")]


@serve.command()
def run(
    path: _Path,
    arguments: _Arguments = None,
    app_dir: _AppDir = ".",
    name: _Name = None,
    route_prefix: _RoutePrefix = None,
    runtime_env: _RuntimeEnv = None,
    runtime_env_json: _RuntimeEnvJson = None,
    working_dir: _WorkingDir = None,
    http_host: _HttpHost = None,
    http_port: _HttpPort = None,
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
    """Serve until Ctrl-C or SIGTERM, which let accepted requests finish.

    \b
    Examples:
      sunglint serve run main:app --reload
      sunglint serve run main:build_app model=small
      sunglint serve run serve.yaml
    """
    from sunglint.cli import serve_foreground

    if reload and not blocking:
        raise CommandError("--reload has to stay running, so drop --non-blocking.", BAD_USAGE)
    target = Target(
        *(path, arguments or [], app_dir, name, route_prefix),
        *(runtime_env, runtime_env_json, working_dir, http_host, http_port),
    )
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
def deploy(
    path: _Path,
    arguments: _Arguments = None,
    app_dir: _AppDir = ".",
    name: _Name = None,
    route_prefix: _RoutePrefix = None,
    runtime_env: _RuntimeEnv = None,
    runtime_env_json: _RuntimeEnvJson = None,
    working_dir: _WorkingDir = None,
    http_host: _HttpHost = None,
    http_port: _HttpPort = None,
    address: AddressOption = None,
) -> None:
    """Deploy to a running session or cluster, and return once it serves.

    Applications that an earlier deploy had and this one lacks are deleted.

    Example: sunglint start && sunglint serve deploy serve.yaml
    """
    from sunglint.cli import serve_foreground

    target = Target(
        *(path, arguments or [], app_dir, name, route_prefix),
        *(runtime_env, runtime_env_json, working_dir, http_host, http_port),
    )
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
    """Show the state of the ingresses, the applications and their deployments.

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
    """Show the config from which each running application was deployed.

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
    app_dir: _AppDir = ".",
    output_path: Annotated[
        str | None, typer.Option("--output-path", "-o", help="Default: standard output.")
    ] = None,
) -> None:
    """Write a config for applications, with the options that their code sets.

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
    http_host: _HttpHost = None,
    http_port: _HttpPort = None,
    proxy_location: Annotated[
        str | None, typer.Option(help="EveryNode (the default), HeadOnly or Disabled.")
    ] = None,
    address: AddressOption = None,
    grpc_port: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start Serve, with no application yet, in a running session or cluster.

    Example: sunglint start && sunglint serve start --http-port 9000
    """
    import sunglint.serve

    if grpc_port is not None:
        raise CommandError("Sunglint does not support gRPC, and so no --grpc-port.", BAD_USAGE)
    join_lasting(address)
    sunglint.serve.start(proxy_location, given(host=http_host, port=http_port) or None)
    print("Serve is running.")


@serve.command()
def scale(
    application: str,
    deployment: str,
    count: Annotated[int, typer.Argument(min=0)],
    address: AddressOption = None,
) -> None:
    """Resize a deployment of an application that has external_scaler_enabled.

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
def _reported(exit_code: int = 1) -> Iterator[None]:
    """These are how Serve refuses an application, so they need no traceback."""
    try:
        yield
    except (RuntimeError, TypeError, ValueError) as error:
        raise CommandError(printable(str(error)), exit_code) from None
