"""What the controller writes down before it acts, so that its successor can carry on.

The files are on the controller's node, where it is also restarted. They need outlive only its
process, so they are not synced, and only the same version of Sunglint ever reads them.
"""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import shutil
import stat
from collections.abc import Set
from typing import Any

from msgspec import Struct, structs

from sunglint.serve._control.reconciler import Reconciler
from sunglint.serve._control.twin_files import TwinFiles
from sunglint.serve._definition.settings import HTTPOptions, LoggingConfig, ProxyLocation
from sunglint.serve._definition.specs import AppSpec

logger = logging.getLogger("sunglint.serve")


class Saved(Struct):
    reconciler: Reconciler
    secret: bytes
    revision: int = 0
    logging_config: LoggingConfig | None = None
    http: HTTPOptions | None = None
    location: ProxyLocation | None = None
    """None until it has been decided where ingresses run, if anywhere."""
    ingresses: dict[str, str] = {}
    """The name of each one's ward, by node."""
    closing: bool = False


class Checkpoint:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._code: dict[str, dict[str, bytes]] = {}
        self._state = TwinFiles(os.path.join(folder, "state"))
        self._failing = False
        os.makedirs(folder, mode=0o700, exist_ok=True)
        found = os.lstat(folder)
        if found.st_uid != os.getuid() or stat.S_IMODE(found.st_mode) & 0o077:
            raise PermissionError(f"Serve keeps its state in {folder}, which is not private.")

    def load(self) -> Saved | None:
        if (state := self._state.read()) is None:
            return None
        saved: Saved = pickle.loads(state)
        for name in os.listdir(self._folder):
            if name.endswith(".code"):
                self._code[name.removesuffix(".code")] = self._read(name)
        return saved

    def save(self, saved: Saved) -> None:
        try:
            self._state.write(pickle.dumps(saved, pickle.HIGHEST_PROTOCOL))
        except OSError as error:
            if not self._failing:
                logger.error("Serve would not survive a restart of its controller: %s", error)
            self._failing = True
            self._state.clear()  # An old state would be worse than none.
        else:
            self._failing = False

    def set_code_aside(self, spec: AppSpec) -> AppSpec:
        """Return `spec` without its code, which may be large, and is written only this once."""
        code = {each.name: each.code for each in spec.deployments}
        self._write(f"{spec.version}.code", code)
        self._code[spec.version] = code
        light = tuple(structs.replace(each, code=b"") for each in spec.deployments)
        return structs.replace(spec, deployments=light)

    def code(self, version: str, deployment: str) -> bytes:
        return self._code[version][deployment]

    def keep_code_of(self, versions: Set[str]) -> None:
        for version in self._code.keys() - versions:
            del self._code[version]
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._folder, f"{version}.code"))

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read(self, name: str) -> Any:
        with open(os.path.join(self._folder, name), "rb") as file:
            return pickle.load(file)

    def _write(self, name: str, value: object) -> None:
        draft = os.path.join(self._folder, "draft")
        with open(draft, "wb") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        os.replace(draft, os.path.join(self._folder, name))
