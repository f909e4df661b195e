"""PyTorch Lightning inside a TorchTrainer's loop.

Lightning comes as two packages whose classes do not mix, `lightning` and `pytorch_lightning`. Each
class here exists for both, and a program gets the one for the package that it has imported.
"""

import importlib
import importlib.util
import sys
from typing import TYPE_CHECKING

from sunglint.train._frameworks import require_framework


def _package() -> str:
    both = ("lightning", "pytorch_lightning")
    imported = (name for name in both if sys.modules.get(name))
    installed = (name for name in both if importlib.util.find_spec(name))
    return next(imported, None) or next(installed, both[0])


require_framework(__name__, _package())

from sunglint.train.lightning._strategies import RayDeepSpeedStrategy, prepare_trainer

__all__ = [
    "RayDDPStrategy",
    "RayDeepSpeedStrategy",
    "RayFSDPStrategy",
    "RayLightningEnvironment",
    "RayTrainReportCallback",
    "prepare_trainer",
]

if TYPE_CHECKING:
    from sunglint.train.lightning._for_lightning import (
        RayDDPStrategy,
        RayFSDPStrategy,
        RayLightningEnvironment,
        RayTrainReportCallback,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(
                f"Sunglint does not provide train.lightning.{name}. It has {', '.join(__all__)}."
            )
        package = _package()
        require_framework(__name__, package)
        return getattr(importlib.import_module(f"{__name__}._for_{package}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
