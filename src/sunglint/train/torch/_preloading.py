"""Which libraries over torch a worker may start with, and what such a worker must then mend."""

from __future__ import annotations

import sys

from sunglint.core.preloading import TRANSFORMERS_MODULES

_TRAINER = ("transformers.trainer",)
_FOR_WORKERS = {
    "accelerate": ("accelerate",),
    "lightning.fabric": ("lightning.pytorch",),
    "pytorch_lightning": ("pytorch_lightning",),
    "transformers": TRANSFORMERS_MODULES,
    "transformers.trainer": _TRAINER,
    "sunglint.train.huggingface.transformers": _TRAINER,
}
"""By the module whose presence in the driver shows that they will be needed."""


def libraries_in_use() -> tuple[str, ...]:
    """Only what this process has imported counts: a loop may set a variable before it imports."""
    wanted = (names for sign, names in _FOR_WORKERS.items() if sys.modules.get(sign))
    return tuple(dict.fromkeys(name for names in wanted for name in names))


def correct_ranks(world_rank: int, local_rank: int) -> None:
    """These read their rank when imported. Left at 0, every rank would write rank 0's files."""
    for name, rank in (
        ("lightning_utilities.core.rank_zero", world_rank),
        ("torchmetrics.utilities.prints", local_rank),
    ):
        if decorator := getattr(sys.modules.get(name), "rank_zero_only", None):
            decorator.rank = rank
