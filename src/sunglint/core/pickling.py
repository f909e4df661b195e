"""cloudpickle, adjusted so that shipped code loads, and fails with a traceback worth reading."""

from __future__ import annotations

import functools
import io
import marshal
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            # cloudpickle would replace the file name, and tracebacks would lose their lines.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, FunctionType | type):
            name = getattr(value, "__module__", None)
            if isinstance(name, str) and (module := sys.modules.get(name)) is not None:
                _ship_whole_if_unimportable(name, module)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


@functools.lru_cache(maxsize=4096)
def _ship_whole_if_unimportable(name: str, module: ModuleType) -> None:
    """A module that was loaded from a path, as pytest and plug-in systems do, has a name that
    means nothing in another process."""
    is_source = str(getattr(module, "__file__", "")).endswith(".py")
    if is_source and name == module.__name__ != "__main__":
        top = name.partition(".")[0]
        if not any(finder.find_spec(top, None) for finder in _finders()):
            cloudpickle.register_pickle_by_value(module)


def _finders() -> list[Any]:
    return [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
