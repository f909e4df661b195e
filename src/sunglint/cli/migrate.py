"""`sunglint migrate`: changes a Ray program's imports, and lists what Sunglint lacks."""

from __future__ import annotations

import contextlib
import difflib
import errno
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sunglint.cli.errors import BAD_USAGE, FAILED, CommandError

MAX_BYTES = 200_000_000
_SUFFIXES = (".py", ".pyi", ".ipynb")
_NOT_THE_USERS = frozenset({"__pycache__", "node_modules", "site-packages"})


def migrate(
    paths: Annotated[list[Path], typer.Argument(help="Scripts, notebooks, or folders of them.")],
    write: Annotated[bool, typer.Option("--write", help="Change the files.")] = False,
) -> None:
    """Change a program's imports from Ray to Sunglint.

    It prints a diff, and changes nothing without --write. It lists each use of Ray that Sunglint
    lacks and each file that could not be read, and the status is then 1.

    Example: sunglint migrate src/ train.py --write
    """
    if missing := [str(path) for path in paths if not path.exists()]:
        raise CommandError(f"There is no file or folder named {', '.join(missing)}.", BAD_USAGE)
    from sunglint.cli.migration.sources import UnreadableError

    problems: list[str] = []
    files = {os.path.realpath(file): file for path in paths for file in _files(path, problems)}
    changed = 0
    for file in files.values():
        try:
            changed += _migrate_file(file, write, problems)
        except UnreadableError as error:
            problems.append(f"{file}:{error}. It was left as it is.")
        except BrokenPipeError:
            raise  # The diff's reader has gone, which is no fault of the file.
        except OSError as error:
            problems.append(f"{file}: {error.strerror or error}. It was left as it is.")
    summary = f"{changed} of {len(files)} file{'s' * (len(files) != 1)}"
    if write or not changed:
        summary += " changed."
    else:
        summary += " would change. Add --write to change them."
    print(*problems, summary, sep="\n", file=sys.stderr)
    if problems:
        raise typer.Exit(FAILED)


def _files(path: Path, problems: list[str]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return

    def report(error: OSError) -> None:
        problems.append(f"{error.filename}: {error.strerror}. It was left as it is.")

    for folder, children, names in os.walk(path, onerror=report):
        children[:] = sorted(each for each in children if _is_the_users(Path(folder, each)))
        # macOS leaves a "._name" beside each file that it copies to another kind of disk.
        wanted = (name for name in names if name.endswith(_SUFFIXES) and name[0] != ".")
        yield from (Path(folder, name) for name in sorted(wanted))


def _is_the_users(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return not (folder.name[0] == "." or folder.name in _NOT_THE_USERS or is_environment)


def _migrate_file(file: Path, write: bool, problems: list[str]) -> bool:
    """Return whether it has imports to change."""
    from sunglint.cli.migration.imports import import_edits
    from sunglint.cli.migration.sources import Edit, Source
    from sunglint.cli.migration.support import SupportCheck

    if not file.is_file():
        raise OSError("Not a regular file")
    if file.stat().st_size > MAX_BYTES:
        raise OSError(f"Larger than the limit of {MAX_BYTES:,} bytes")
    source = Source(file.read_bytes(), is_notebook=file.suffix == ".ipynb")
    if "ray" not in source.text:
        return False
    edits: list[Edit] = []
    check = SupportCheck()
    for passage in source.passages():
        edits += import_edits(passage)
        try:
            findings = check.check(passage.tree)
        except RecursionError:
            problems.append(f"{file}:{passage.where(1)}: nested too deeply to be checked")
        else:
            problems += [f"{file}:{passage.where(line)}: {text}" for line, text in findings]
    if not edits:
        return False
    edited = source.edited(edits)
    if write:
        _replace(file, source.encode(edited))
    _print_diff(file, source.encode_for_diff(source.text), source.encode_for_diff(edited))
    return True


def _print_diff(file: Path, old: bytes, new: bytes) -> None:
    name = os.fsencode(file)
    lines = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, *lines, name, name):
        ending = b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n"
        sys.stdout.buffer.write(line + ending)
    sys.stdout.buffer.flush()


def _replace(file: Path, content: bytes) -> None:
    """A crash or a full disk leaves the old file whole. A symbolic link stays one."""
    target = file.resolve()
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=".sunglint-")
    try:
        with open(descriptor, "wb") as out:
            out.write(content)
            out.flush()
            os.fsync(descriptor)
        before = target.stat()
        with contextlib.suppress(PermissionError):
            os.chown(temporary, before.st_uid, before.st_gid)
        shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except BaseException:
        os.unlink(temporary)
        raise
