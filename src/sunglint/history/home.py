"""Where Sunglint keeps what outlives a session."""

from __future__ import annotations

import os


def state_dir() -> str:
    """SUNGLINT_HOME, or else the user's state folder. It may not exist yet."""
    if home := os.environ.get("SUNGLINT_HOME"):
        return os.path.abspath(os.path.expanduser(home))
    import platformdirs

    return platformdirs.user_state_dir("sunglint")


def history_dir() -> str:
    """The folder that holds one folder for each session."""
    return os.path.join(state_dir(), "history")


def make_private_dir(path: str) -> None:
    """Create `path` and its missing parents, for this user alone."""
    if not os.path.isdir(path):
        make_private_dir(os.path.dirname(path))
        # `makedirs` gives its mode to the last folder only.
        os.makedirs(path, mode=0o700, exist_ok=True)
