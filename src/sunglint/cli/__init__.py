"""The `sunglint` command: the table of commands, and how their errors are shown."""

from __future__ import annotations

import sys

from sunglint.cli.errors import CommandError, exit_with
from sunglint.exceptions import RayError

__all__ = ["main"]

# Name -> "module:attribute" in this package, in the order that --help lists them. The attribute
# is a function with Typer's annotations, or a `typer.Typer` for a command with subcommands.
COMMANDS = {
    "run": "run_help:describe_run",
    "migrate": "migrate:migrate",
    "start": "sessions_live:start",
    "stop": "sessions_live:stop",
    "status": "status:status",
    "dashboard": "dashboard:dashboard",
    "list": "history:list_rows",
    "get": "history:get",
    "summary": "history:summary",
    "explain": "history:explain",
    "logs": "logs:logs",
    "timeline": "history:timeline",
    "sessions": "sessions_past:sessions",
    "metrics": "metrics:metrics",
    "train": "train:train",
    "serve": "serve:serve",
}

# Faults of the input or the surroundings. Anything else is a bug, and keeps its traceback.
EXPECTED_ERRORS = (CommandError, RayError, OSError, ValueError, ModuleNotFoundError)


def main(arguments: list[str] | None = None) -> None:
    """Run a command line, `sys.argv` by default, and exit with its status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["run"] and arguments[1:2] not in (["--help"], ["-h"]):
        # Before Typer is imported: programs start sooner, and get their arguments untouched.
        from sunglint.cli.run import run

        run(arguments[1:])

    from sunglint.cli.app import build_app

    wanted = [name for name in arguments[:1] if name in COMMANDS] or list(COMMANDS)
    try:
        build_app({name: COMMANDS[name] for name in wanted})(arguments, prog_name="sunglint")
    except EXPECTED_ERRORS as error:
        exit_with(error)
