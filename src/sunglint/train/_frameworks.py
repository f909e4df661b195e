"""The frameworks that Train works with, and the error for one that is missing or too old."""

from __future__ import annotations

import importlib.util
from importlib import metadata
from typing import NamedTuple

from packaging.version import InvalidVersion, Version


class Framework(NamedTuple):
    distribution: str
    oldest: str
    other_distributions: tuple[str, ...] = ()
    """Those that install the same module."""


FRAMEWORKS = {
    "accelerate": Framework("accelerate", "1.3"),
    "lightgbm": Framework("lightgbm", "4.4"),
    "lightning": Framework("lightning", "2.1"),
    "pytorch_lightning": Framework("pytorch-lightning", "2.1"),
    "torch": Framework("torch", "2.3"),
    "transformers": Framework("transformers", "4.52"),
    "xgboost": Framework("xgboost", "3.0", ("xgboost-cpu",)),
}
"""By the name that each is imported as."""


def require_framework(part: str, module: str) -> None:
    """Raise an error that says what to install, unless `part` of Sunglint can use `module`."""
    framework = FRAMEWORKS[module]
    needs = f"{part} needs {framework.distribution} {framework.oldest} or newer"
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{needs}. Install it with: pip install {framework.distribution}", name=module
        )
    for name in (framework.distribution, *framework.other_distributions):
        found = _installed_version(name)
        # By release, so that a nightly build of the oldest release passes.
        if found is not None and Version(found.base_version) < Version(framework.oldest):
            raise ImportError(
                f"{needs}, but {found} is installed. "
                f'Upgrade it with: pip install "{name}>={framework.oldest}"',
                name=module,
            )


def _installed_version(distribution: str) -> Version | None:
    try:
        return Version(metadata.version(distribution))
    except (metadata.PackageNotFoundError, InvalidVersion):
        return None  # A build from source is its owner's business.
