"""The public classes, for programs that use `pytorch_lightning`."""

from pytorch_lightning.callbacks import Callback
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy

from sunglint.train.lightning._callback import ReportsEpochs
from sunglint.train.lightning._strategies import ShardsOnWorkers, WorkerRanks, WorkerStrategy


class RayDDPStrategy(WorkerStrategy, DDPStrategy):
    __doc__ = WorkerStrategy.__doc__
    _package = "pytorch_lightning"


class RayFSDPStrategy(ShardsOnWorkers, FSDPStrategy):
    __doc__ = ShardsOnWorkers.__doc__
    _package = "pytorch_lightning"


class RayLightningEnvironment(WorkerRanks, LightningEnvironment):
    __doc__ = WorkerRanks.__doc__


class RayTrainReportCallback(ReportsEpochs, Callback):
    __doc__ = ReportsEpochs.__doc__
