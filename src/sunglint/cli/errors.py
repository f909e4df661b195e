"""The error that a command raises to end with one line and an exit status."""

import sys
from typing import NoReturn

FAILED = 1
BAD_USAGE = 2


class CommandError(Exception):
    """Shown as `sunglint: MESSAGE` on standard error, with no traceback."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def exit_with(error: Exception) -> NoReturn:
    print(f"sunglint: {error}", file=sys.stderr)
    sys.exit(error.exit_code if isinstance(error, CommandError) else FAILED)
