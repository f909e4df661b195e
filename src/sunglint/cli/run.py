"""`sunglint run`."""


def described() -> None:
    """Run an unchanged Ray program on the embedded engine."""
