"""The exit statuses, and the error that a command raises to end with one line and one of them."""

import sys
from typing import NoReturn

FAILED = 1
BAD_USAGE = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


class CommandError(Exception):
    """Shown as `sunglint: MESSAGE` on standard error, with no traceback."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def exit_with(error: Exception) -> NoReturn:
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else error.strerror
    print(f"sunglint: {text}", file=sys.stderr)
    sys.exit(error.exit_code if isinstance(error, CommandError) else FAILED)
