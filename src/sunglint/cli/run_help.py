"""`sunglint run` as the help shows it. `main` starts the command itself without Typer."""

from typing import Annotated

import typer

from sunglint.cli.run import run


def describe_run(
    program: Annotated[
        list[str], typer.Argument(metavar="(SCRIPT | -m MODULE | -c CODE | -) [ARGS]...")
    ],
) -> None:
    """Run an unchanged Ray program on the embedded engine.

    It works as `python` does, but `import ray` gives Sunglint: in the program, in its workers and
    in the children that it starts with multiprocessing. Ray need not be installed.

    \b
    Examples:
      sunglint run train.py --epochs 3
      sunglint run -m pytest tests/
    """
    run(program)
