"""The errors that only datasets raise."""

from sunglint.data._execution.submitter import ExecutionTimeoutError
from sunglint.data._transforms.bad_rows import TooManyBadRowsError

__all__ = ["ExecutionTimeoutError", "TooManyBadRowsError"]
