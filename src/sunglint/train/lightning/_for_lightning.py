"""The public classes, for programs that use `lightning.pytorch`."""

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from sunglint.train.lightning._callback import ReportsEpochs
from sunglint.train.lightning._strategies import ShardsOnWorkers, WorkerRanks, WorkerStrategy


class RayDDPStrategy(WorkerStrategy, DDPStrategy):
    __doc__ = WorkerStrategy.__doc__
    _package = "lightning.pytorch"


class RayFSDPStrategy(ShardsOnWorkers, FSDPStrategy):
    __doc__ = ShardsOnWorkers.__doc__
    _package = "lightning.pytorch"


class RayLightningEnvironment(WorkerRanks, LightningEnvironment):
    __doc__ = WorkerRanks.__doc__


class RayTrainReportCallback(ReportsEpochs, Callback):
    __doc__ = ReportsEpochs.__doc__
