"""The public classes, for programs that use `lightning.pytorch`. Their bases document them."""

from lightning.pytorch.callbacks import Callback
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from sunglint.train.lightning._callback import ReportsEpochs
from sunglint.train.lightning._strategies import ShardsOnWorkers, WorkerRanks, WorkerStrategy


class RayDDPStrategy(WorkerStrategy, DDPStrategy):
    _package = "lightning.pytorch"


class RayFSDPStrategy(ShardsOnWorkers, FSDPStrategy):
    _package = "lightning.pytorch"


class RayLightningEnvironment(WorkerRanks, LightningEnvironment):
    pass


class RayTrainReportCallback(ReportsEpochs, Callback):
    pass
