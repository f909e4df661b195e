"""`sunglint run`: starts a program as `python` would, with `ray` an alias of Sunglint.

The program runs in this process, so signals, streams and the exit status need no forwarding.
"""

from __future__ import annotations

import builtins
import importlib.util
import marshal
import os
import sys
import zipimport
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType, TracebackType
from typing import NoReturn

from sunglint.cli.errors import BAD_USAGE, CommandError, exit_with
from sunglint.core import ray_alias

USAGE = "Usage: sunglint run (SCRIPT | -m MODULE | -c CODE | -) [ARGS]..."
PYC_HEADER_BYTES = 16


def run(arguments: list[str]) -> NoReturn:
    """Run the program that `arguments` name as `__main__`, and exit as it does."""
    try:
        ray_alias.install()
    except RuntimeError as refusal:
        exit_with(refusal)
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    # For good, unlike runpy: threads and exit handlers still need it when its last line has run.
    sys.modules["__main__"] = main
    try:
        exec(_load(arguments, main), vars(main))
    except CommandError as error:
        exit_with(error)
    except SystemExit:
        raise
    except BaseException:
        # The interpreter reports it, so that Ctrl-C ends in SIGINT and the program's hook runs.
        _hide_launcher_from_next_traceback()
        raise
    sys.exit(0)


def _load(arguments: list[str], main: ModuleType) -> CodeType:
    """Set `sys.argv`, `sys.path[0]` and the attributes of `main`, and return its code."""
    match arguments:
        case [] | ["--"]:
            raise CommandError(f"There is no program to run. {USAGE}", BAD_USAGE)
        case ["-m" | "-c" as option]:
            raise CommandError(f"{option} needs a value. {USAGE}", BAD_USAGE)
        case ["-m", module, *rest]:
            _enter(["-m", *rest], os.getcwd())
            code = _load_spec(_find_module(module), main)
            sys.argv[0] = main.__file__ or module
            return code
        case ["-c", source, *rest]:
            _enter(["-c", *rest], "")
            return _compile(source, "<string>")
        case ["-", *_]:
            _enter(arguments, "")
            main.__file__ = "<stdin>"
            return _compile(sys.stdin.buffer.read(), "<stdin>")
        case ["--", *rest]:
            return _load_path(rest, main)
        case [joined, *rest] if joined.startswith(("-m", "-c")):
            return _load([joined[:2], joined[2:], *rest], main)
        case [option, *_] if option.startswith("-"):
            raise CommandError(
                f"`sunglint run` has no option {option}. Python's own options go before it, "
                "as in: python -u -m sunglint run SCRIPT",
                BAD_USAGE,
            )
    return _load_path(arguments, main)


def _enter(argv: list[str], folder: str, *, even_if_safe_path: bool = False) -> None:
    sys.argv = list(argv)
    # With -P or -I, Python put no folder first for the launcher, and would put none for a script.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif even_if_safe_path:
        sys.path.insert(0, folder)


def _find_module(name: str) -> ModuleSpec:
    if not name or name.startswith("."):
        raise CommandError(f"-m needs a module's full name, not {name!r}.", BAD_USAGE)
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # Its package was found, and failed to import something else.
        spec = None
    if spec is None:
        hint = " To run a file, leave out -m." if name.endswith(".py") else ""
        raise CommandError(f"No module named {name}.{hint}")
    if spec.submodule_search_locations is not None:
        return _find_module(f"{name}.__main__")
    return spec


def _load_spec(spec: ModuleSpec, main: ModuleType) -> CodeType:
    get_code = getattr(spec.loader, "get_code", None)
    code = get_code(spec.name) if get_code else None
    if not isinstance(code, CodeType):
        raise CommandError(f"The module {spec.name} has no Python code to run.")
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    return code


def _load_path(argv: list[str], main: ModuleType) -> CodeType:
    path = os.path.join(os.getcwd(), argv[0])
    if os.path.isdir(path) or _is_zip(path):
        _enter(argv, path, even_if_safe_path=True)
        if (spec := PathFinder.find_spec("__main__", [path])) is None:
            raise CommandError(f"{argv[0]} has no __main__.py to run.")
        return _load_spec(spec, main)
    try:
        with open(path, "rb") as script:
            content = script.read()
    except OSError as error:
        raise CommandError(f"Cannot open {argv[0]}: {error.strerror}.", BAD_USAGE) from None
    _enter(argv, os.path.dirname(os.path.realpath(path)))
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    if content.startswith(importlib.util.MAGIC_NUMBER):
        code: CodeType = marshal.loads(content[PYC_HEADER_BYTES:])
        return code
    return _compile(content, path)


def _is_zip(path: str) -> bool:
    with suppress(zipimport.ZipImportError):
        zipimport.zipimporter(path)
        return True
    return False


def _compile(source: str | bytes, filename: str) -> CodeType:
    # dont_inherit: the program must not get this module's `from __future__` line.
    return compile(source, filename, "exec", dont_inherit=True)


def _hide_launcher_from_next_traceback() -> None:
    report = sys.excepthook

    def report_program_frames(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        sys.excepthook = report
        while traceback and traceback.tb_frame.f_globals is not globals():
            traceback = traceback.tb_next
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        report(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = report_program_frames
