"""What a write does about the files that its folder holds already."""

from __future__ import annotations

import enum
from typing import Any


class SaveMode(str, enum.Enum):
    """What a write does when its folder already holds files. Files cannot be upserted."""

    APPEND = "append"
    OVERWRITE = "overwrite"
    IGNORE = "ignore"
    ERROR = "error"
    CREATE = "create"
    UPSERT = "upsert"


def parse_mode(mode: Any) -> SaveMode:
    choices = [each.value for each in SaveMode if each is not SaveMode.UPSERT]
    if mode not in choices:
        raise ValueError(f"mode must be one of {', '.join(map(repr, choices))}, not {mode!r}.")
    return SaveMode(mode)
