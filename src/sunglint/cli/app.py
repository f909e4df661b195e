"""Builds the Typer application from the table of commands."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Annotated

import typer

from sunglint._version import __version__


def build_app(commands: Mapping[str, str]) -> typer.Typer:
    """An application with `commands`, given as name -> "module:attribute"."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        # Help texts are plain: "sunglint[data]" must not be read as a style.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_sunglint)
    for name, place in commands.items():
        module, attribute = place.split(":")
        command = getattr(importlib.import_module(f"sunglint.cli.{module}"), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def _show_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        print(f"sunglint {__version__}")
        raise typer.Exit


def _sunglint(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Load data, train models and serve them through Ray's API.

    The exit status is 0 for success, 1 for a failure, 2 for bad usage and 130 for Ctrl-C.

    Example: sunglint run my_ray_program.py
    """
