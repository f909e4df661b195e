"""`sunglint sessions list` and `sunglint sessions prune`."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.history_options import FormatOption, parse_age, session_names
from sunglint.cli.output import Format, note, printable, show_rows, size
from sunglint.history import folders
from sunglint.history.home import history_dir

_COLUMNS = ("name", "state", "engine", "start_time_ms", "end_time_ms", "attempts", "failed")

sessions = typer.Typer(rich_markup_mode=None)


@sessions.callback(invoke_without_command=True)
def _default(context: typer.Context, output: FormatOption = Format.table) -> None:
    """List the sessions that have a history, or remove some.

    Example: sunglint sessions prune --older-than 30d
    """
    if context.invoked_subcommand is None:
        list_sessions(output)
    elif output is not Format.table:
        raise CommandError("--format goes after `list`.", BAD_USAGE)


@sessions.command("list")
def list_sessions(output: FormatOption = Format.table) -> None:
    """List the sessions, the last one first.

    Example: sunglint sessions list --format json
    """
    from sunglint.history.sessions import describe_all

    rows = describe_all()
    if output is Format.table:
        sized = [{**row, "size": size(row["size_bytes"])} for row in rows]
        show_rows(sized, [*_COLUMNS, "size", "entrypoint"], output)
    else:
        show_rows(rows, [*_COLUMNS, "size_bytes", "entrypoint", "path"], output)
    if not rows:
        note(f"There is no history in {history_dir()} yet.")


@sessions.command()
def prune(
    names: Annotated[
        list[str] | None, typer.Argument(help="Sessions to remove.", autocompletion=session_names)
    ] = None,
    older_than: Annotated[str | None, typer.Option(help="An age, such as 12h or 30d.")] = None,
    keep: Annotated[int | None, typer.Option(min=0, help="Spare the last N sessions.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove all that have ended.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove the history of ended sessions.

    Those go that meet every condition given.

    Example: sunglint sessions prune --older-than 30d --keep 5 --dry-run
    """
    if not (names or older_than or keep is not None or everything):
        raise CommandError("Say what to remove: names, --older-than, --keep or --all.", BAD_USAGE)
    age = None if older_than is None else parse_age(older_than)
    if older_than is not None and age is None:
        raise CommandError(f"--older-than takes an age such as 30d, not {older_than!r}.", BAD_USAGE)
    known = folders.session_folders()
    if unknown := set(names or ()) - {folder.name for folder in known}:
        raise CommandError(f"There is no session {min(unknown)!r}. Nothing was removed.")
    freed = []
    for folder in known[: max(0, len(known) - (keep or 0))]:
        if (names and folder.name not in names) or (age and folder.written_at > time.time() - age):
            continue
        if folders.has_writer(folder.path):
            note(f"{folder.name} is running, and stays.")
            continue
        if not dry_run:
            folders.remove(folder)
        print(printable(folder.name))
        freed.append(folder.size)
    verb = "Would remove" if dry_run else "Removed"
    note(f"{verb} {len(freed)} session{'s' * (len(freed) != 1)}, {size(sum(freed))}.")
