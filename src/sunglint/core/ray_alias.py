"""Makes `ray` and its submodules the same module objects as Sunglint's."""


def install() -> None:
    """Make `import ray` give Sunglint, in this process and the workers that run its code."""
    raise NotImplementedError


def is_installed() -> bool:
    return False
