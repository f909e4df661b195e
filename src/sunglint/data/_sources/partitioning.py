"""Columns that are written in the names of folders, and filters on them."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from sunglint.core import uris

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


class PartitionStyle(str, enum.Enum):
    """How folders name their values: `year=2024/month=5`, or `2024/5`."""

    HIVE = "hive"
    DIRECTORY = "dir"


@dataclass(frozen=True)
class Partitioning:
    """Says which columns the folders below `base_dir` hold.

    The style "dir" needs `field_names`, one for each level; None leaves a level out. Values are
    text unless `field_types` gives `int`, `float` or `bool`. Hive's name for a null is always
    understood, and `null_fallback` adds another.
    """

    style: PartitionStyle | str
    base_dir: str | os.PathLike[str] | None = None
    field_names: Sequence[str | None] | None = None
    field_types: Mapping[str, type] | None = None
    filesystem: Any = None
    null_fallback: str | None = None

    def __post_init__(self) -> None:
        if self.style not in list(PartitionStyle):
            raise ValueError(f'style must be "hive" or "dir", not {self.style!r}.')
        if isinstance(self.field_names, str):
            raise TypeError(f"field_names must be a list, such as [{self.field_names!r}].")
        if self.style == PartitionStyle.DIRECTORY and not self.field_names:
            raise ValueError('Partitioning("dir") needs field_names, one for each level of folder.')
        for name, kind in (self.field_types or {}).items():
            if kind not in _TYPES:
                raise ValueError(f"The type of {name!r} must be str, int, float or bool: {kind!r}.")
        # Kept in the form that listed paths have, which is also free of credentials.
        base = os.fspath(self.base_dir or "")
        object.__setattr__(self, "base_dir", uris.path_in(base) if uris.is_uri(base) else base)
        object.__setattr__(self, "_local_base", os.path.abspath(os.path.expanduser(base)))

    def _folders(self, path: str) -> list[str]:
        """The folders between `base_dir` and the file, or none if the file is elsewhere."""
        bases = (str(self.base_dir), vars(self)["_local_base"]) if self.base_dir else ()
        prefixes = [f"{base.rstrip('/')}/" for base in bases] or [""]
        below = next((path[len(each) :] for each in prefixes if path.startswith(each)), "")
        return [folder for folder in below.split("/")[:-1] if folder]

    def _arrow_type(self, name: str) -> pa.DataType:
        return _TYPES[(self.field_types or {}).get(name, str)]


class PathPartitionParser:
    """Called with a file's path, gives the values in its folders' names."""

    def __init__(self, partitioning: Partitioning) -> None:
        self.scheme = partitioning

    @staticmethod
    def of(
        style: PartitionStyle | str = PartitionStyle.HIVE,
        base_dir: str | None = None,
        field_names: Sequence[str | None] | None = None,
        field_types: Mapping[str, type] | None = None,
        filesystem: Any = None,
    ) -> PathPartitionParser:
        """A parser for the `Partitioning` with these arguments."""
        scheme = Partitioning(style, base_dir, field_names, field_types, filesystem)
        return PathPartitionParser(scheme)

    def __call__(self, path: str) -> dict[str, Any]:
        folders, names = self.scheme._folders(path), list(self.scheme.field_names or ())
        pairs: Iterable[tuple[str | None, str]]
        if self.scheme.style == PartitionStyle.HIVE:
            parts = [folder.partition("=") for folder in folders]
            pairs = [(unquote(key), text) for key, equals, text in parts if key and equals]
            if names and pairs and (keys := [key for key, _ in pairs]) != names:
                raise ValueError(f"{path} is partitioned by {keys}, and field_names is {names}.")
        elif folders and len(folders) != len(names):
            raise ValueError(
                f"{path} is in {len(folders)} folders, {folders}, and field_names is {names}. "
                "Give base_dir= the folder that the partitions are in."
            )
        else:
            pairs = zip(names, folders, strict=False)
        return {key: self._value(key, text, path) for key, text in pairs if key is not None}

    def _value(self, key: str, text: str, path: str) -> Any:
        if text in (NULL_PARTITION, self.scheme.null_fallback):
            return None
        text = unquote(text) if self.scheme.style == PartitionStyle.HIVE else text
        kind = (self.scheme.field_types or {}).get(key, str)
        try:
            return _TRUTHS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            raise ValueError(
                f"{path} has {text!r} for {key!r}, which field_types says is {kind.__name__}."
            ) from None


class PathPartitionFilter:
    """Keeps the files for whose folders' values, given as a dict, `filter_fn` is true."""

    def __init__(
        self,
        path_partition_parser: PathPartitionParser,
        filter_fn: Callable[[dict[str, Any]], bool],
    ) -> None:
        self.parser = path_partition_parser
        self._filter_fn = filter_fn

    @staticmethod
    def of(
        filter_fn: Callable[[dict[str, Any]], bool],
        style: PartitionStyle | str = PartitionStyle.HIVE,
        base_dir: str | None = None,
        field_names: Sequence[str | None] | None = None,
        field_types: Mapping[str, type] | None = None,
        filesystem: Any = None,
        null_fallback: str | None = None,
    ) -> PathPartitionFilter:
        """A filter for the `Partitioning` with these arguments."""
        scheme = Partitioning(style, base_dir, field_names, field_types, filesystem, null_fallback)
        return PathPartitionFilter(PathPartitionParser(scheme), filter_fn)

    def __call__(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if self.apply(path)]

    def apply(self, path: str) -> bool:
        """Whether the file is to be read."""
        return bool(self._filter_fn(self.parser(path)))
