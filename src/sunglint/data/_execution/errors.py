"""Words a worker's failure for the user: which operator, on which files, and why."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sunglint.exceptions import ObjectLostError, RayTaskError, WorkerCrashedError

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OWN_FRAME = re.compile(rf'  File "{re.escape(_PACKAGE)}/.*\n(    .*\n)*')


def explained(error: RayTaskError, operator: str, files: Sequence[str] = ()) -> BaseException:
    """The same error, catchable as before. Its text shows the user's frames rather than ours."""
    if lacks_its_input(error):
        return lost_blocks(operator)
    text = _OWN_FRAME.sub("", error.traceback_str)
    if '  File "' not in text:
        about_the_data = isinstance(error.cause, ValueError | TypeError | OSError)
        text = text.partition("\n")[2] if about_the_data else error.traceback_str
    text = text.rstrip()
    if files and not any(path in str(error.cause) for path in files):
        text += f"\n{operator} failed{on_files(files)}."
    if isinstance(error.cause, ValueError) and "read-only" in str(error.cause):
        text += "\nTo change a batch in place, pass zero_copy_batch=False."
    if "pandas/core/arrays/arrow/" in text:
        text += (
            "\npandas lacks some operations on Arrow dtypes. For NumPy dtypes, set "
            "DataContext.get_current().enable_arrow_backed_pandas_conversion = False."
        )
    return RayTaskError(operator, text, error.cause, pid=error.pid).as_instanceof_cause()


def lacks_its_input(error: RayTaskError) -> bool:
    """Whether the task failed for want of a block, before any code of the user's had run."""
    in_a_function = '  File "' in _OWN_FRAME.sub("", error.traceback_str)
    return isinstance(error.cause, ObjectLostError) and not in_a_function


def lost_blocks(reader: str) -> ObjectLostError:
    return ObjectLostError(
        f"{reader} needs blocks that were lost with the node or the process that held them, and a "
        "dataset does not compute a block twice. Run it again from its source; on nodes that may "
        "go away, write what is costly to files, or use a CheckpointConfig."
    )


def gave_up(error: Exception, operator: str, files: Sequence[str], failures: int) -> Exception:
    times = "once" if failures == 1 else f"{failures} times"
    # The engine counts each of our attempts as a task that was never retried.
    reason = re.sub(r"^.*\(max_retries=0\): ", "", str(error))
    return WorkerCrashedError(
        f"{operator} lost its worker {times}{on_files(files)}, and gave up. The last time: {reason}"
    )


def on_files(files: Sequence[str]) -> str:
    if not files:
        return ""
    more = f" and {len(files) - 3} more files" if len(files) > 3 else ""
    return f" on rows from {', '.join(files[:3])}{more}"
