"""`sunglint serve explain`: why an application's deployments changed their sizes."""

from __future__ import annotations

import datetime
from typing import Annotated, Any

import typer

from sunglint.cli.errors import CommandError
from sunglint.cli.history_options import FormatOption, SessionOption, TimeoutOption, reading
from sunglint.cli.output import Format, note, printable, show_rows
from sunglint.core.spelling import suggestion

_COLUMNS = ("time_ms", "deployment", "from", "to", "reason", "inputs")
_APPLICATIONS = "SELECT DISTINCT subject FROM library_events WHERE kind = 'serve.application'"


def explain(
    app: Annotated[str, typer.Argument(help="The application's name.")] = "default",
    deployment: Annotated[
        str | None, typer.Option("--deployment", "-d", help="Only this deployment.")
    ] = None,
    inputs: Annotated[
        bool, typer.Option("--inputs", help="Also all that each decision was made from.")
    ] = False,
    session: SessionOption = None,
    output: FormatOption = Format.table,
    timeout: TimeoutOption = 30,
) -> None:
    """Show each autoscaling decision with its reason.

    The session may be live or past.

    Example: sunglint serve explain default --inputs
    """
    from sunglint.serve._autoscaling import journal

    with reading(session, timeout) as history:
        rows: list[dict[str, Any]] = [
            {"time_ms": round(1000 * at)} | {name: fields[name] for name in _COLUMNS[1:]}
            for at, fields in journal.events(history, journal.DECISION, app)
        ]
        apps = [subject.removeprefix("serve/") for (subject,) in history.execute(_APPLICATIONS)]
    if not rows and app not in apps:
        hint = suggestion(app, apps) if apps else "It has none: choose another with --session."
        raise CommandError(printable(f"This session has no application {app!r}. {hint}"))
    scaled = sorted({row["deployment"] for row in rows})
    rows = [row for row in rows if deployment in (None, row["deployment"])]
    if output is not Format.table:
        show_rows(rows, _COLUMNS, output)
    else:
        width = max((len(row["deployment"]) for row in rows), default=0)
        for row in rows:
            print(_line(row, width))
            if inputs and row["inputs"]:
                given = (f"{k}={v:.4g}" for k, v in row["inputs"].items() if v is not None)
                print(f"    {' '.join(given)}")
    if not rows and scaled:
        note(f"There is no decision on {deployment!r}. There are some on: {', '.join(scaled)}.")
    elif not rows:
        note(f"The autoscaler has not resized any deployment of {app!r}.")


def _line(row: dict[str, Any], width: int) -> str:
    when = datetime.datetime.fromtimestamp(row["time_ms"] / 1000).isoformat(" ", "milliseconds")
    change = f"holds at {row['to']}" if row["from"] == row["to"] else f"{row['from']} → {row['to']}"
    line = f"{when}  {row['deployment']:{width}}  {change}: {row['reason']}"
    return printable(line).replace("\n", "\\n")
