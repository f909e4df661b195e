"""Has Lightning use the processes, ranks and devices that Train has set up.

The classes are mixed into those of either Lightning package, so this module imports neither.
"""

from __future__ import annotations

import functools
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import enable_wrap

from sunglint.train import get_context
from sunglint.train.torch import get_device
from sunglint.train.torch._fsdp import shard, skip_offloading_on_cpus

if TYPE_CHECKING:
    _Lightnings = Any
else:
    _Lightnings = object

logger = logging.getLogger("sunglint.train")

TrainerT = TypeVar("TrainerT")

_WITHOUT_EFFECT = {
    "process_group_backend": "Use TorchConfig(backend=...).",
    "timeout": "Use TorchConfig(timeout_s=...).",
    "start_method": "Remove it.",
}


class WorkerRanks(_Lightnings):
    """Tells Lightning this worker's ranks, in place of what SLURM's or torchrun's variables say."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def world_size(self) -> int:
        return get_context().get_world_size()

    def global_rank(self) -> int:
        return get_context().get_world_rank()

    def local_rank(self) -> int:
        return get_context().get_local_rank()

    def node_rank(self) -> int:
        return get_context().get_node_rank()

    def set_world_size(self, size: int) -> None:
        """Ignored: Lightning works it out from `devices`, which is not the number of workers."""

    def set_global_rank(self, rank: int) -> None:
        """Ignored, like `set_world_size`."""

    def teardown(self) -> None:
        """Leaves WORLD_SIZE set, since the process group outlasts a `Trainer`."""


class WorkerStrategy(_Lightnings):
    """Lightning's strategy, with the same arguments, on this worker's device and process group."""

    _package: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name, advice in _WITHOUT_EFFECT.items():
            if kwargs.get(name) is not None:
                logger.warning(
                    "%s(%s=...) has no effect, because the workers have already started. %s",
                    *(type(self).__name__, name, advice),
                )
        super().__init__(*args, **kwargs)

    @property
    def root_device(self) -> torch.device:
        return get_device()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Gives each worker its own part of a `DataLoader`'s samples."""
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_environment(self) -> None:
        self._check_fit()
        super().setup_environment()

    def setup(self, trainer: Any) -> None:
        connector = trainer._signal_connector  # Lightning has no public switch for its handler.
        connector.register_signal_handlers = functools.partial(_leave_sigterm_alone, connector)
        super().setup(trainer)

    def _configure_launcher(self) -> None:
        """Lightning must start no processes."""

    def _check_fit(self) -> None:
        if not isinstance(self.cluster_environment, WorkerRanks):
            raise RuntimeError(
                f"This Trainer would take its ranks from {type(self.cluster_environment).__name__}"
                ", not from the workers. Pass plugins=[RayLightningEnvironment()] to it."
            )
        wanted, given = self.parallel_devices[0].type, self.root_device.type
        if wanted != given:
            raise RuntimeError(
                f"This Trainer's accelerator is {wanted!r}, but the worker's device is {given!r}. "
                f"Pass accelerator={given!r} to it, or change use_gpu in the ScalingConfig."
            )

    def __repr__(self) -> str:
        # The other package's Trainer refuses this object with no more explanation than its repr.
        mixed = all(sys.modules.get(name) for name in ("lightning", "pytorch_lightning"))
        advice = (
            ". This program has imported both lightning and pytorch_lightning: import only one, "
            "and before sunglint.train.lightning"
        )
        return f"<{type(self).__name__} for {self._package}{advice if mixed else ''}>"


def _leave_sigterm_alone(connector: Any) -> None:
    """Lightning's handler starts a collective in the one rank that got the signal, which puts the
    group out of step. Without it, that worker dies, and the run treats it as any other death."""
    before = signal.getsignal(signal.SIGTERM)
    type(connector).register_signal_handlers(connector)
    if before is not None and signal.getsignal(signal.SIGTERM) is not before:
        signal.signal(signal.SIGTERM, before)


class ShardsOnWorkers(WorkerStrategy):
    """Lightning's FSDPStrategy, with the same arguments, on the workers' GPUs or CPUs."""

    broadcast: Any

    def _setup_model(self, model: torch.nn.Module) -> Any:
        if self.root_device.type != "cpu":
            return super()._setup_model(model)
        if FullyShardedDataParallel.fsdp_modules(model):  # The user has wrapped its parts.
            skip_offloading_on_cpus(model)
            return super()._setup_model(model)
        model = shard(model, self.root_device, self._fsdp_arguments())
        # Lightning does the rest, and would warn that its policy comes too late.
        policy = self.kwargs.pop("auto_wrap_policy", None)
        model = super()._setup_model(model)
        if policy is not None:
            self.kwargs["auto_wrap_policy"] = policy
        return model

    def model_sharded_context(self) -> Any:
        if self.root_device.type != "cpu":
            return super().model_sharded_context()
        return enable_wrap(wrapper_cls=FullyShardedDataParallel, **self._fsdp_arguments())

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Lightning has all ranks read rank 0's path, but a download is only on its own node."""
        first = self.broadcast(checkpoint_path)
        path = first if os.path.exists(first) else checkpoint_path
        self.broadcast = lambda value, src=0: value
        try:
            return super().load_checkpoint(path, *args, **kwargs)
        finally:
            del self.broadcast

    def _fsdp_arguments(self) -> dict[str, Any]:
        """Lightning names the device by its index, and a CPU has none."""
        return {
            "device_id": self.root_device,
            "cpu_offload": self.cpu_offload,
            "mixed_precision": self.mixed_precision_config,
            "sharding_strategy": self.sharding_strategy,
            **self.kwargs,
        }

    def _check_fit(self) -> None:
        super()._check_fit()
        if self.root_device.type == "cpu" and "mixed" in self.precision_plugin.precision:
            raise RuntimeError(
                f"With FSDP, Lightning has precision={self.precision_plugin.precision!r} only on "
                'GPUs. Use "32-true" or "bf16-true", or RayDDPStrategy.'
            )


class RayDeepSpeedStrategy:
    """Not supported. It can be imported, so that a program which only offers it still runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "Sunglint does not support RayDeepSpeedStrategy. "
            "Use RayFSDPStrategy to shard a model, or RayDDPStrategy."
        )


def prepare_trainer(trainer: TrainerT) -> TrainerT:
    """Check that a Lightning `Trainer` will train with the other workers, and return it."""
    if (strategy := getattr(trainer, "strategy", None)) is None:
        raise TypeError(
            f"prepare_trainer() takes a Lightning Trainer, not {type(trainer).__name__}."
        )
    if not isinstance(strategy, WorkerStrategy):
        raise RuntimeError(
            f"With {type(strategy).__name__}, the workers would not train one model. "
            "Pass strategy=RayDDPStrategy() or strategy=RayFSDPStrategy() to the Trainer."
        )
    strategy._check_fit()
    return trainer
