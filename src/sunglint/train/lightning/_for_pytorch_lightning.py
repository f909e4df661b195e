"""The public classes, for programs that use `pytorch_lightning`. Their bases document them."""

from pytorch_lightning.callbacks import Callback
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy

from sunglint.train.lightning._callback import ReportsEpochs
from sunglint.train.lightning._strategies import ShardsOnWorkers, WorkerRanks, WorkerStrategy


class RayDDPStrategy(WorkerStrategy, DDPStrategy):
    _package = "pytorch_lightning"


class RayFSDPStrategy(ShardsOnWorkers, FSDPStrategy):
    _package = "pytorch_lightning"


class RayLightningEnvironment(WorkerRanks, LightningEnvironment):
    pass


class RayTrainReportCallback(ReportsEpochs, Callback):
    pass
