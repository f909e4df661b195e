"""What the campaign raises when a promise is not kept, and its one way to wait."""

import time

PATIENCE_S = 90


class Broken(AssertionError):
    """A promise of Sunglint's was not kept."""


def wait_until_none(problem, patience_s=PATIENCE_S):
    """`problem()` gives words for what is still wrong, or a false value once nothing is."""
    deadline = time.monotonic() + patience_s
    while words := problem():
        if time.monotonic() >= deadline:
            raise Broken(f"After {patience_s} s, {words}")
        time.sleep(0.02)
