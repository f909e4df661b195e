"""`sunglint metrics export`."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.history_options import connecting
from sunglint.cli.output import note, printable

_TARGET = re.compile(
    r"(?:http://)?([\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})(?:/|/metrics)?", flags=re.ASCII
)
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}

metrics = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    help="Set up Prometheus and Grafana.\n\nExample: sunglint metrics export monitoring",
)


@metrics.command()
def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is missing.")],
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST:PORT",
            help="A session's metrics endpoint; may be repeated. Default: the running session's.",
        ),
    ] = None,
    scrape_interval: Annotated[float, typer.Option(help="Seconds, from 0.1 to 120.")] = 5,
    token_file: Annotated[
        Path | None, typer.Option(help="A file with the token of an endpoint not on loopback.")
    ] = None,
    prometheus_url: Annotated[
        str, typer.Option(help="Where Grafana finds Prometheus.")
    ] = "http://127.0.0.1:9090",
    force: Annotated[
        bool, typer.Option("--force", help="Replace files that are edited, or not an export's.")
    ] = False,
) -> None:
    """Write the files that set up Prometheus and Grafana.

    They are a scrape config, alert rules, and Grafana's dashboards and provisioning files.

    Example: sunglint metrics export monitoring --target 127.0.0.1:8080
    """
    from sunglint.dashboard._grafana.files import CONFIG, PROVISIONING, Settings, files
    from sunglint.dashboard._grafana.folder import in_the_way, write

    folder, token_file = _absolute(folder), token_file and _absolute(token_file)
    if not 0.1 <= scrape_interval <= 120:
        raise CommandError(f"--scrape-interval takes 0.1 to 120, not {scrape_interval}.", BAD_USAGE)
    if not re.fullmatch(r"https?://[^\s/]\S*", prometheus_url):
        message = f"--prometheus-url takes http://HOST:PORT or the like, not {prometheus_url!r}."
        raise CommandError(message, BAD_USAGE)
    for text in map(str, (folder, token_file, prometheus_url)):
        if re.search("[\ud800-\udfff]", text):
            raise CommandError(f"{text!r} is not UTF-8, so no config can name it.", BAD_USAGE)
    targets = list(dict.fromkeys(map(_address, target or [_running_endpoint()])))
    texts = files(folder, Settings(targets, scrape_interval, prometheus_url, token_file))
    if not force and (others := in_the_way(folder, texts)):
        raise CommandError(
            f"Nothing was written, because these files in {str(folder)!r} were edited or are not "
            f"an export's: {', '.join(others)}. Choose another folder, or pass --force."
        )
    try:
        write(folder, texts)
    except OSError as error:
        raise CommandError(
            f"The export cannot write {error.filename or str(folder)!r}: {error.strerror}. "
            "Choose another folder."
        ) from None
    if token_file is not None and not os.path.isfile(token_file):
        note(f"There is no file {str(token_file)!r} yet. Every scrape fails until there is.")
    config, provisioning = (shlex.quote(str(folder / each)) for each in (CONFIG, PROVISIONING))
    print(f"Wrote {len(texts)} files, to scrape {', '.join(targets)}. Start the servers with:")
    print(printable(f"  prometheus --web.listen-address=127.0.0.1:9090 --config.file={config}"))
    print(printable(f"  GF_PATHS_PROVISIONING={provisioning} grafana server"))


def _absolute(path: Path) -> Path:
    """A shell leaves the ~ of --token-file=~/token as it is."""
    return Path(os.path.expanduser(path)).absolute()


def _running_endpoint() -> str:
    with connecting(None) as engine:
        if engine is not None and engine.welcome.metrics_url:
            return engine.welcome.metrics_url
        problem = (
            "No embedded session is running"
            if engine is None
            else f"The session {engine.name} has no metrics endpoint"
        )
    raise CommandError(
        f"{problem}. Start one with init(metrics_export_port=8080) or `sunglint start "
        "--metrics-export-port 8080`, or say where it will be with --target 127.0.0.1:8080."
    )


def _address(text: str) -> str:
    if not (match := _TARGET.fullmatch(text)) or not 0 < int(match[2]) < 2**16:
        raise CommandError(
            f"--target takes HOST:PORT, such as 127.0.0.1:8080, not {text!r}.", BAD_USAGE
        )
    return f"{_ANY_ADDRESS.get(match[1], match[1])}:{int(match[2])}"
