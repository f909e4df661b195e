"""`sunglint run` as the help shows it. `main` starts the command itself without Typer."""

from typing import Annotated

import typer

from sunglint.cli.run import run


def describe_run(
    program: Annotated[
        str, typer.Argument(help="A script, -m MODULE, -c CODE, or - for standard input.")
    ],
    args: Annotated[
        list[str] | None, typer.Argument(help="The program's own, passed on untouched.")
    ] = None,
) -> None:
    """Run an unchanged Ray program on the embedded engine.

    It works as `python` does, but `import ray` gives Sunglint: in the program, in its workers and
    in the children that it starts with multiprocessing. Ray need not be installed.

    \b
    Examples:
      sunglint run train.py --epochs 3
      sunglint run -m pytest tests/
    """
    run([program, *(args or ())])
