"""What `sunglint serve run` and `deploy` were asked to serve: a file, or an import path."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sunglint.cli.errors import BAD_USAGE, CommandError

if TYPE_CHECKING:
    from sunglint.serve._files.config import ServeConfig

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass
class Target:
    """None stands for an option that was not given."""

    path: str
    arguments: list[str]
    app_dir: str
    name: str | None
    route_prefix: str | None
    runtime_env: str | None
    runtime_env_json: str | None
    working_dir: str | None
    http_host: str | None
    http_port: int | None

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
        if misplaced := flags + self.arguments:
            raise CommandError(
                f"{misplaced[0]} goes with an import path. With a file, set it in the "
                f"application's entry in {self.path}.",
                BAD_USAGE,
            )

    def _entry(self) -> dict[str, Any]:
        pairs = [argument.partition("=") for argument in self.arguments]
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
            except ValueError as error:
                message = f"--runtime-env-json is not valid JSON: {error}."
                raise CommandError(message, BAD_USAGE) from None
        return check_mapping(environment, "runtime_env") | given(working_dir=self.working_dir)


def existing_folder(app_dir: str) -> str:
    if not os.path.isdir(app_dir):
        raise CommandError(f"--app-dir must be a folder, and {app_dir} is not one.", BAD_USAGE)
    return os.path.abspath(app_dir)


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
