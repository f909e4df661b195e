"""What `sunglint serve run` and `deploy` were asked to serve: a file, or an import path."""

from __future__ import annotations

import functools
import inspect
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sunglint.cli.errors import BAD_USAGE, CommandError

if TYPE_CHECKING:
    from sunglint.serve._files.config import ServeConfig

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")

AppDirOption = Annotated[str, typer.Option("--app-dir", "-d", help="The folder to import from.")]
HttpHostOption = Annotated[str | None, typer.Option(help="Where to listen. Default: 127.0.0.1.")]
HttpPortOption = Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 8000.")]
_Text = str | None


@dataclass
class Target:
    """Its fields are the two commands' arguments. None stands for one that was not given."""

    path: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG_OR_IMPORT_PATH",
            help="A YAML file, or an application or its builder, such as main:app.",
        ),
    ]
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="The builder's args.")
    ] = None
    app_dir: AppDirOption = "."
    name: Annotated[_Text, typer.Option(help='The application\'s name. Default: "default".')] = None
    route_prefix: Annotated[_Text, typer.Option(help='Its URL path. Default: "/".')] = None
    runtime_env: Annotated[_Text, typer.Option(help="A YAML file that holds a runtime_env.")] = None
    runtime_env_json: Annotated[_Text, typer.Option(help="A runtime_env, as JSON.")] = None
    working_dir: Annotated[_Text, typer.Option(help="The runtime_env's working_dir.")] = None
    http_host: HttpHostOption = None
    http_port: HttpPortOption = None

    def __post_init__(self) -> None:
        self.app_dir = existing_folder(self.app_dir)
        is_config = os.path.exists(self.path) and not self.path.endswith(".py")
        self.is_file = is_config or self.path.lower().endswith(_CONFIG_SUFFIXES)

    def read(self) -> ServeConfig:
        """The checked config. A file is read anew each time."""
        from sunglint.serve._files.config import check_config
        from sunglint.serve._files.document import Document, read_document
        from sunglint.serve.config import HTTPOptions

        if self.is_file:
            self._refuse_application_options()
            config = check_config(read_document(self.path))
        else:
            config = check_config(Document({"applications": [self._entry()]}))
        if flags := given(host=self.http_host, port=self.http_port):
            written = config.http_options or HTTPOptions()
            config.http_options = HTTPOptions(**written.model_dump() | flags)
        return config

    def _refuse_application_options(self) -> None:
        names = ("name", "route_prefix", "runtime_env", "runtime_env_json", "working_dir")
        flags = [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) is not None]
        if misplaced := flags + (self.arguments or []):
            raise CommandError(
                f"{misplaced[0]} goes with an import path. With a file, set it in the "
                f"application's entry in {self.path}.",
                BAD_USAGE,
            )

    def _entry(self) -> dict[str, Any]:
        pairs = [argument.partition("=") for argument in self.arguments or ()]
        for key, equals, value in pairs:
            if not key or not equals:
                raise CommandError(
                    f"An application's arguments are KEY=VALUE, unlike {key + equals + value!r}.",
                    BAD_USAGE,
                )
        return given(
            name=self.name,
            route_prefix=self.route_prefix,
            import_path=self.path,
            runtime_env=self._environment() or None,
            args={key: value for key, _, value in pairs} or None,
        )

    def _environment(self) -> dict[str, Any]:
        from sunglint.serve._definition.checks import check_mapping
        from sunglint.serve._files.document import read_document

        if self.runtime_env is not None and self.runtime_env_json is not None:
            raise CommandError("Give --runtime-env or --runtime-env-json, not both.", BAD_USAGE)
        if self.runtime_env is not None:
            environment = read_document(self.runtime_env).data or {}
        else:
            try:
                environment = json.loads(self.runtime_env_json or "{}")
            except (ValueError, RecursionError) as error:
                message = f"--runtime-env-json is not valid JSON: {error}."
                raise CommandError(message, BAD_USAGE) from None
        return check_mapping(environment, "runtime_env") | given(working_dir=self.working_dir)


def taking_target(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of a Target in place of the command's first parameter."""
    fields = inspect.signature(Target, eval_str=True).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        target = Target(**{name: values.pop(name) for name in fields})
        command(target, **values)

    parameters = [*fields.values(), *own]
    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded


def existing_folder(app_dir: str) -> str:
    if not os.path.isdir(app_dir):
        raise CommandError(f"--app-dir must be a folder, and {app_dir} is not one.", BAD_USAGE)
    return os.path.abspath(app_dir)


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
