"""`sunglint logs`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.history_options import SessionOption, TimeoutOption, reading
from sunglint.cli.output import note, show_log

if TYPE_CHECKING:
    from sunglint.history.logs import Source
    from sunglint.history.reader import History

_KINDS = ("task", "actor", "worker", "job", "cluster")


def logs(
    kind: Annotated[
        str | None,
        typer.Argument(
            help="task, actor, worker, job or cluster. Without it, every worker.",
            autocompletion=lambda: list(_KINDS),
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Argument(metavar="ID", help="Its id; for cluster, a log's name.")
    ] = None,
    identifier: Annotated[str | None, typer.Option("--id", help="The same as ID.")] = None,
    pid: Annotated[int | None, typer.Option(help="A worker's or actor's process.")] = None,
    attempt_number: Annotated[
        int, typer.Option("--attempt-number", "-a", min=0, help="Which attempt at a task.")
    ] = 0,
    out: Annotated[bool, typer.Option("--out", help="Standard output alone.")] = False,
    err: Annotated[bool, typer.Option("--err", help="Standard error alone.")] = False,
    tail: Annotated[int, typer.Option(min=-1, help="The last lines only; -1 for all.")] = -1,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    session: SessionOption = None,
    timeout: TimeoutOption = 3600,
) -> None:
    """Show what a task, actor, worker or job wrote.

    `cluster` lists the logs' names, or shows one.

    Example: sunglint logs task 0000010000000007 --err
    """
    from sunglint.history import logs

    if kind is not None and kind not in _KINDS:
        raise CommandError(
            f"There is no log of {kind!r}. Choose from: {', '.join(_KINDS)}.", BAD_USAGE
        )
    if identifier is not None and name is not None:
        raise CommandError("Give ID or --id, not both.", BAD_USAGE)
    identifier = identifier or name
    stream = None if out == err else "err" if err else "out"
    with reading(session, timeout) as history:
        if kind == "cluster":
            groups = logs.file_names(history, None, None, identifier)
            names = sorted(each for group in groups.values() for each in group)
            if len(names) != 1:
                print(*names, sep="\n")
                return
            source, stream = logs.of_worker(history, filename=names[0]), names[0][-3:]
        else:
            source = _source(history, kind, identifier, pid, attempt_number)
        for data in logs.read(history, source, stream, tail=tail, follow=follow):
            show_log([data])
        if dropped := history.other_drops().get("logs"):
            note(f"{dropped:,} pieces of this session's logs were dropped at a limit.")


def _source(
    history: History, kind: str | None, identifier: str | None, pid: int | None, attempt: int
) -> Source:
    from sunglint.history import logs

    if pid is not None and kind in (None, "actor", "worker") and identifier is None:
        return logs.of_worker(history, pid=pid)
    if kind is None and identifier is None:
        return logs.of_session()
    if kind is None or identifier is None or pid is not None:
        raise CommandError(
            "Say whose log to show: task ID, actor ID, job ID, worker ID or --pid PID.", BAD_USAGE
        )
    if kind == "task":
        return logs.of_task(history, identifier, attempt)
    if kind == "worker":
        return logs.of_worker(history, worker_id=identifier)
    return (logs.of_actor if kind == "actor" else logs.of_job)(history, identifier)
