"""The `sunglint` command: the table of commands, and how they end."""

from __future__ import annotations

import os
import sys

from sunglint.cli.errors import BAD_USAGE, INTERRUPTED, PIPE_CLOSED, CommandError, exit_with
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

    try:
        try:
            _dispatch(arguments)
        finally:
            _flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        sys.exit(PIPE_CLOSED)
    except EXPECTED_ERRORS as error:
        exit_with(error)


def _dispatch(arguments: list[str]) -> None:
    from sunglint.cli.app import build_app

    match arguments:
        case ["--install-completion" | "--show-completion" as option, shell] if shell.isalpha():
            # Typer would ignore the name, and act for the shell that it detects.
            raise CommandError(f"{option} takes no shell's name. Run it in {shell}.", BAD_USAGE)
    wanted = [name for name in arguments[:1] if name in COMMANDS] or list(COMMANDS)
    try:
        build_app({name: COMMANDS[name] for name in wanted})(arguments, prog_name="sunglint")
    except SystemExit as ending:
        # Typer ends with 1 for a closed pipe, and for Ctrl-C at a question.
        cause = ending.__context__
        while cause is not None:
            if isinstance(cause, BrokenPipeError | KeyboardInterrupt):
                raise cause from None
            cause = cause.__context__
        raise


def _flush() -> None:
    """Left to the interpreter's exit, a failure would print a traceback and end with 120."""
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
