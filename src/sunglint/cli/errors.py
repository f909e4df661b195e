"""The error that a command raises to end with one line and an exit status."""

FAILED = 1
BAD_USAGE = 2


class CommandError(Exception):
    """Shown as `sunglint: MESSAGE` on standard error, with no traceback."""

    def __init__(self, message: str, exit_code: int = FAILED) -> None:
        super().__init__(message)
        self.exit_code = exit_code
