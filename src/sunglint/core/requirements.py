"""The `pip` field of a `runtime_env`: reading requirements, and finding those that are not met."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Iterator
from importlib import metadata

from packaging.requirements import Requirement

# UTF-32's mark begins with UTF-16's. `pip freeze > file` writes UTF-16 in Windows PowerShell.
_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(?:-r|--requirement[=\s])\s*(.+)")
# These say how to download and build, which changes nothing about what is installed already.
_DOWNLOAD_OPTION = re.compile(r"-[if]|--(?!editable|constraint|requirement)")


def parse_lines(lines: Iterable[str], option: str) -> tuple[str, ...]:
    """The requirements in a list whose items are as the lines of a requirements file."""
    return tuple(_parse([(option, line) for line in lines], os.getcwd(), option, set()))


def parse_file(path: str, option: str) -> tuple[str, ...]:
    return tuple(_parse_file(path, option, set()))


def unmet(requirements: Iterable[str]) -> list[str]:
    """Describe each requirement that this process's packages do not satisfy."""
    problems = []
    wanted = [(Requirement(each), "") for each in requirements]
    seen = set()
    for requirement, extra in wanted:  # Grows as it goes, by what extras need.
        if requirement.marker is not None and not requirement.marker.evaluate({"extra": extra}):
            continue
        requirement.marker = None
        if (text := str(requirement)) in seen:
            continue
        seen.add(text)
        try:
            installed = metadata.distribution(requirement.name)
        except metadata.PackageNotFoundError:
            problems.append(f"{text} (not installed)")
            continue
        if not requirement.specifier.contains(installed.version, prereleases=True):
            problems.append(f"{text} ({installed.version} is installed)")
        for name in sorted(requirement.extras):
            wanted += [(Requirement(each), name) for each in installed.requires or ()]
    return problems


def _parse_file(path: str, option: str, seen: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(path)) in seen:
        return
    seen.add(real)
    try:
        with open(path, "rb") as file:
            raw = file.read()
    except OSError as error:
        raise ValueError(f"{option}: {path} cannot be read: {error.strerror}.") from None
    encoding = next((name for marks, name in _ENCODINGS if raw.startswith(marks)), "utf-8-sig")
    lines = [
        (f"{option}: {path}, line {number}", line)
        for number, line in _joined_lines(raw.decode(encoding, errors="replace"))
    ]
    yield from _parse(lines, os.path.dirname(path), option, seen)


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line with its continuations, and the number of the first."""
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r\n?|\n", text), ""], 1):
        line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield number - len(parts) + 1, "".join(parts)
            parts = []


def _parse(lines: list[tuple[str, str]], folder: str, option: str, seen: set[str]) -> Iterator[str]:
    for place, raw in lines:
        line = " ".join(_COMMENT.sub("", raw).split())
        if "\0" in line or re.search("[\ud800-\udfff]", line):
            raise ValueError(f"{place}: {line!r:.200} is not text.")
        if included := _INCLUDE.fullmatch(line):
            yield from _parse_file(os.path.join(folder, included[1].strip("\"'")), option, seen)
        elif line and not _DOWNLOAD_OPTION.match(line):
            try:
                yield _checkable(line.split(" --")[0])
            except (ValueError, KeyError, RecursionError):
                raise ValueError(
                    f"{place}: {line!r} is not a requirement. Sunglint checks packages and does "
                    "not install them, so name each one, as in 'numpy>=2'."
                ) from None


def _checkable(text: str) -> str:
    """Its normal spelling. Some parse and then fail to compare, which must not be in a worker."""
    requirement = Requirement(text)
    requirement.specifier.contains("1")
    if requirement.marker is not None:
        requirement.marker.evaluate({"extra": ""})
    return str(requirement)
