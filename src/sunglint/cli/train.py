"""`sunglint train list` and `sunglint train show`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.history_options import FormatOption
from sunglint.cli.output import Format, Row, note, printable, show_log, show_rows, show_value, size

if TYPE_CHECKING:
    from sunglint.core.storage.location import Location

_RUN = ("name", "state", "start_time_ms", "end_time_ms", "attempts", "reports", "checkpoints")
_ATTEMPT = ("attempt", "start_time_ms", "end_time_ms", "workers", "reports", "outcome", "fault")
_REPORT = ("time_ms", "attempt", "checkpoint")

train = typer.Typer(
    rich_markup_mode=None,
    no_args_is_help=True,
    help="Show training runs, past and live.\n\nExample: sunglint train show my_run --reports",
)


@train.command("list")
def list_runs(
    storage_path: Annotated[
        str | None,
        typer.Argument(help="A folder or URI. By default, ~/ray_results and the history's runs."),
    ] = None,
    output: FormatOption = Format.table,
) -> None:
    """List runs, the last one first.

    Example: sunglint train list s3://bucket/runs
    """
    from sunglint.cli import train_runs

    rows = train_runs.known_runs() if storage_path is None else train_runs.runs_in(storage_path)
    rows.sort(key=lambda row: (-(row.get("start_time_ms") or 0), row["name"]))
    show_rows(rows, [*_RUN, "path"], output)
    if not rows:
        note("There are no runs to show. Those elsewhere: sunglint train list STORAGE_PATH")


@train.command()
def show(
    run: Annotated[str, typer.Argument(help="A run's name, or its folder's path or URI.")],
    reports: Annotated[bool, typer.Option("--reports", help="Every report, a row each.")] = False,
    log: Annotated[
        int | None, typer.Option(metavar="RANK", min=0, help="What this rank printed.")
    ] = None,
    attempt: Annotated[
        int | None, typer.Option(min=1, help="With --reports or --log: this attempt's only.")
    ] = None,
    output: FormatOption = Format.table,
) -> None:
    """Show a run's attempts, failures, checkpoints and validations.

    \b
    Examples:
      sunglint train show my_run
      sunglint train show my_run --reports --format csv
      sunglint train show ~/ray_results/my_run --log 0
    """
    from sunglint.cli import train_runs

    if log is not None and (reports or output is not Format.table):
        raise CommandError("--log goes with neither --reports nor --format.", BAD_USAGE)
    if attempt is not None and log is None and not reports:
        raise CommandError("--attempt needs --reports or --log.", BAD_USAGE)
    if output is Format.csv and not reports:
        raise CommandError("A run is not one table. For CSV, add --reports.", BAD_USAGE)
    try:
        folder = train_runs.find_run(run)
        if log is not None:
            _show_log(folder, log, attempt)
        elif reports:
            _show_reports(train_runs.reports(folder, attempt), output)
        elif output is Format.table:
            _show_story(train_runs.describe(folder))
        else:
            show_value(train_runs.describe(folder), output)
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise CommandError(printable(str(error))) from None


def _show_story(run: Row) -> None:
    counts = {"attempts": len(run["attempts"]) or None, "checkpoints": len(run["checkpoints"])}
    goodput = None if run["goodput"] is None else f"{run['goodput']:.0%}"
    show_rows([{**run, **counts, "goodput": goodput}], [*_RUN, "goodput"], Format.table)
    print(f"\nFolder: {printable(run['path'])}")
    if run["metrics"] is not None:
        said = (f"{name}={text}" for name, text in _metric_cells(run["metrics"]).items())
        print(f"Last report: {printable(' '.join(said))}")
    for name, count in run["dropped_rows"].items():
        print(f"Rows of {printable(name)} dropped to give the ranks equal shares: {count}")

    _section("Attempts", [_with_fault(row) for row in run["attempts"]], [*_ATTEMPT, "reason"])
    _section("States", run["timeline"], ["time_ms", "attempt", "state", "reason"])
    stored = [
        row | {"size": row["size_bytes"] and size(row["size_bytes"])} for row in run["checkpoints"]
    ]
    status = ["status"] * any(row["status"] != "COMMITTED" for row in stored)
    _section("Checkpoints, the best last", *_spread(stored, ["name", "time_ms", "size", *status]))
    validations = run["validations"]
    _section("Validations", *_spread(validations, ["checkpoint", "time_ms", "status", "seconds"]))
    for row in validations:
        if why := row["error"] or row["reason"]:
            print(f"\nValidation of {printable(row['checkpoint'])}\n{printable(str(why))}")
    for row in run["attempts"]:
        for error in row["errors"]:
            print(f"\nFailure in attempt {row['attempt']}\n{printable(error.rstrip())}")


def _with_fault(row: Row) -> Row:
    fault = row["fault"]
    return {**row, "fault": fault and f"{fault['kind']} ({fault['detail']})"}


def _section(title: str, rows: list[Row], columns: list[str]) -> None:
    if rows:
        print(f"\n{title}")
        show_rows(rows, columns, Format.table)


def _show_reports(rows: list[Row], output: Format) -> None:
    if output in (Format.table, Format.csv):
        show_rows(*_spread(rows, list(_REPORT), for_csv=output is Format.csv), output)
    else:
        show_value(rows, output)
    if not rows:
        note("There are no reports to show.")


def _spread(
    rows: list[Row], columns: list[str], for_csv: bool = False
) -> tuple[list[Row], list[str]]:
    """Give each metric a column. A prefix keeps its name from being ours, or a formula."""
    from sunglint.train._storage.metric_values import flatten

    spread: list[Row] = []
    for row in rows:
        cells = flatten(row["metrics"]) if for_csv else _metric_cells(row["metrics"])
        named = {
            printable(f"metrics/{name}" if for_csv or name in columns else name): cell
            for name, cell in cells.items()
        }
        spread.append({column: row[column] for column in columns} | named)
    return spread, list(dict.fromkeys([*columns, *(name for row in spread for name in row)]))


def _metric_cells(metrics: dict[str, Any]) -> dict[str, str]:
    """A table's three decimals would show a learning rate as 0."""
    from sunglint.train._storage.metric_values import flatten

    flat = flatten(metrics).items()
    return {name: f"{value:.6g}" if type(value) is float else str(value) for name, value in flat}


def _show_log(folder: Location, rank: int, attempt: int | None) -> None:
    from sunglint.cli import train_runs

    if not (logs := train_runs.logs(folder, rank, attempt)):
        which = "" if attempt is None else f" in attempt {attempt}"
        note(f"{folder} has no log of rank {rank}{which}.")
    for number, parts in logs.items():
        if attempt is None:
            note(f"Attempt {number}:")
        show_log(line for part in parts for line in part.lines())
