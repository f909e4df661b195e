"""Which devices training workers are given. The GPUs are declared, so nothing computes on one.

Workers import this file, and would be slow to start if it imported torch.
"""

import os

import pytest

import sunglint
from sunglint import train
from sunglint.core import device
from sunglint.train.callback import WorkerCallback

HALF_EACH = {"use_gpu": True, "resources_per_worker": {"GPU": 0.5}}
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


class Gatherer(train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        self.metrics = metrics


def report_devices():
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    train.report(
        {
            "device": device.current(),
            "named": visible[int(device.current().removeprefix("cuda:"))],
            "held": sunglint.get_runtime_context().get_accelerator_ids()["GPU"],
            "visible": visible,
        }
    )


@pytest.fixture
def seen(fit):
    """`seen(loop, ...)` trains, and returns what each rank reported."""

    def seen(loop, callbacks=(), **arguments):
        gatherer = Gatherer()
        fit(loop, run={"callbacks": [gatherer, *callbacks]}, **arguments)
        return gatherer.metrics

    return seen


def test_halves_share_a_gpu_and_each_ranks_device_is_the_one_that_it_holds(shared_session, seen):
    ranks = seen(report_devices, scaling={"num_workers": 3, **HALF_EACH})
    assert [[each["named"]] for each in ranks] == [each["held"] for each in ranks]
    assert sorted(each["named"] for each in ranks) in (["0", "0", "1"], ["0", "1", "1"])
    assert [each["visible"] for each in ranks] == [ranks[0]["visible"]] * 3


@embedded_only
def test_the_nodes_gpus_are_visible_before_a_callback_is_unpickled(shared_session, seen):
    """Unpickling imports the callback's module, which may well start CUDA."""

    class Probe(WorkerCallback):
        def __reduce__(self):
            return arrive, ()

    def arrive():
        if not sunglint.get_gpu_ids():
            return Probe()
        os.environ.setdefault("VISIBLE_AT_IMPORT", os.environ["CUDA_VISIBLE_DEVICES"])
        return WorkerCallback()

    def loop():
        train.report({"visible": sorted(os.environ["VISIBLE_AT_IMPORT"].split(","))})

    assert seen(loop, [Probe()], scaling={"use_gpu": True}) == [{"visible": ["0", "1"]}] * 2


@embedded_only
def test_ranks_that_share_a_gpu_are_refused_nccl(shared_session, fit):
    from sunglint.train.torch import TorchTrainer

    with pytest.raises(train.TrainingFailedError, match=r"ranks 0, 1 share GPU.*gloo") as caught:
        fit(lambda: None, trainer=TorchTrainer, scaling=HALF_EACH, max_failures=-1)
    assert (caught.value.fault.kind, caught.value.fault.detail) == ("training_code", "settings")


@embedded_only
def test_ranks_that_share_a_gpu_may_use_gloo(shared_session, fit):
    import torch

    from sunglint.train.torch import TorchConfig, TorchTrainer, get_device, get_devices

    def loop():
        devices = [None, None]
        torch.distributed.all_gather_object(devices, [get_device(), *get_devices()])
        return devices, os.environ["ACCELERATE_TORCH_DEVICE"]

    result = fit(loop, trainer=TorchTrainer, scaling=HALF_EACH, torch_config=TorchConfig("gloo"))
    assert result.return_value == ([[torch.device("cuda:0")] * 2] * 2, "cuda:0")


@embedded_only
def test_a_torch_without_cuda_is_named_and_not_tried_again(shared_session, fit):
    import torch

    from sunglint.train.torch import TorchTrainer

    if torch.backends.cuda.is_built():
        pytest.skip("needs a torch without CUDA")
    with pytest.raises(train.WorkerGroupError, match="needs a build of torch with CUDA"):
        fit(lambda: None, trainer=TorchTrainer, scaling={"use_gpu": True}, max_failures=-1)


def test_devices_are_numbered_within_those_that_the_user_made_visible(start, seen, monkeypatch):
    names = ["GPU-d4", "GPU-c3", "GPU-b2", "GPU-a1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
    start(num_gpus=4)
    ranks = seen(report_devices, scaling={"use_gpu": True, "resources_per_worker": {"GPU": 2}})
    assert [each["device"] for each in ranks] == ["cuda:0", "cuda:2"]
    assert [each["visible"] for each in ranks] == [ranks[0]["held"] + ranks[1]["held"]] * 2
    assert sorted(ranks[0]["visible"]) == sorted(names)
