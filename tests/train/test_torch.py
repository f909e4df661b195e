"""Real DistributedDataParallel over gloo, on each engine."""

import collections
import logging
import os
import random
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import distributed
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import sunglint
from sunglint import train
from sunglint.train.torch import (
    TorchConfig,
    TorchTrainer,
    enable_reproducibility,
    get_device,
    get_devices,
    prepare_data_loader,
    prepare_model,
)
from sunglint.train.torch._prepare import DeviceLoader, _draws_each_row_once

STEPS = 6
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
"""For what does not depend on the engine, since each attempt takes seconds on Ray."""


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batch_for(step, rank):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * step + rank))


def take_step(model, optimizer, x):
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def weights_from_one_process():
    model, optimizer = make_model()
    for step in range(STEPS):
        take_step(model, optimizer, torch.cat([batch_for(step, 0), batch_for(step, 1)]))
    return model.weight


def loop_with_a_death():
    rank = train.get_context().get_world_rank()
    network, optimizer = make_model()
    first = 0
    if checkpoint := train.get_checkpoint():
        first, weights, momentum = torch.load(Path(checkpoint.path, "state.pt"))
        network.load_state_dict(weights)
        optimizer.load_state_dict(momentum)
    model = prepare_model(network)
    for step in range(first, STEPS):
        if (first, step, rank) == (0, 3, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        loss = take_step(model, optimizer, batch_for(step, rank))
        with tempfile.TemporaryDirectory() as folder:
            state = step + 1, network.state_dict(), optimizer.state_dict()
            torch.save(state, Path(folder, "state.pt"))
            train.report({"loss": loss}, train.Checkpoint.from_directory(folder))
    return network.weight.detach(), train.get_context().get_local_world_size()


class Gatherer(train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        self.metrics = metrics


@embedded_only
def test_a_worker_has_torchs_environment_its_own_samples_and_only_loopback_ports(
    shared_session, fit
):
    def loop():
        loader = prepare_data_loader(DataLoader(range(8), batch_size=2, num_workers=1))
        shuffled = prepare_data_loader(DataLoader(range(64), batch_size=None, shuffle=True))
        epochs = []
        for epoch in range(2):
            shuffled.sampler.set_epoch(epoch)
            epochs.append(list(shuffled))
        with pytest.raises(ValueError, match="batch_sampler"):
            prepare_data_loader(DataLoader(range(8), batch_sampler=BatchSampler(range(8), 2, True)))
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "NODE_RANK", "MASTER_ADDR")
        sockets = psutil.Process().net_connections("tcp")
        train.report(
            {
                "variables": [os.environ[name] for name in names],
                "device": str(get_device()),
                "batches": list(loader),
                "epochs": epochs,
                "hosts": {each.laddr.ip for each in sockets if each.status == "LISTEN"},
            }
        )

    gatherer = Gatherer()
    fit(loop, trainer=TorchTrainer, run={"callbacks": [gatherer]})
    zero, one = gatherer.metrics
    assert (one["variables"], one["device"]) == (["1", "1", "2", "0", "127.0.0.1"], "cpu")
    assert (zero["batches"], one["batches"]) == ([[0, 2], [4, 6]], [[1, 3], [5, 7]])
    assert zero["epochs"][0] != zero["epochs"][1]
    assert sorted(zero["epochs"][1] + one["epochs"][1]) == list(range(64))
    assert zero["hosts"] | one["hosts"] == {"127.0.0.1"}


@embedded_only
def test_reporting_from_one_rank_while_another_trains_on_is_an_error(
    shared_session, fit, monkeypatch
):
    monkeypatch.setattr("sunglint.train._group.watchdog._FIRST_LOOK_S", 0.1)

    def loop():
        network, optimizer = make_model()
        model = prepare_model(network)
        for step in range(STEPS):
            take_step(model, optimizer, batch_for(step, 0))
            if train.get_context().get_world_rank() == 0:
                train.report({})

    expected = r"report\(\) 1 time, but rank 1 called it 0 times and then began a collective"
    with pytest.raises(train.WorkerGroupError, match=expected):
        fit(loop, trainer=TorchTrainer)


@embedded_only
def test_a_long_backward_pass_in_a_rank_that_has_received_more_is_no_deadlock(
    shared_session, fit, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("sunglint.train._group.watchdog._FIRST_LOOK_S", 0.05)
    monkeypatch.setattr("sunglint.train._group.watchdog._FIRST_WARNING_S", 0)
    noticed = tmp_path / "noticed"

    def dawdle():
        x = torch.ones(300, 300, requires_grad=True)
        loss = (x @ x @ x @ x).sum()
        while not noticed.exists():
            loss.backward(retain_graph=True)

    def loop():
        if distributed.get_rank() == 0:
            distributed.recv(torch.ones(1), 1)
            distributed.recv(torch.ones(1), 2)
            dawdle()
        else:
            distributed.send(torch.ones(1), 0)
        train.report({"done": True})

    def notice_after_three_looks(record):
        if caplog.text.count("in dawdle") >= 2:
            noticed.touch()
        return True

    monkeypatch.setattr(logging.getLogger("sunglint.train"), "filters", [notice_after_three_looks])
    assert fit(loop, trainer=TorchTrainer, scaling={"num_workers": 3}).metrics == {"done": True}


@embedded_only
def test_a_return_value_that_cannot_travel_does_not_fail_the_run(shared_session, fit, caplog):
    for loop, cause in [
        (lambda: prepare_model(torch.nn.Linear(1, 1)), "process group"),
        (lambda: threading.Lock(), "cannot pickle"),
    ]:
        result = fit(loop, trainer=TorchTrainer)
        assert (result.return_value, result.timeline[-1].state) == (None, "FINISHED")
        assert "Result.return_value is None" in caplog.messages[-1]
        assert cause in caplog.messages[-1]


def draw_from_every_generator():
    enable_reproducibility(7)
    loader = prepare_data_loader(DataLoader(range(2), collate_fn=noise, num_workers=1))
    draws = [random.random(), np.random.rand(), torch.rand(1).item(), *loader]
    assert torch.are_deterministic_algorithms_enabled()
    train.report({"draws": draws})


def noise(batch):
    return random.random() + np.random.rand() + torch.rand(1).item()


@embedded_only
def test_a_seed_fixes_every_generator_and_those_of_a_loaders_processes(shared_session, fit):
    gatherer = Gatherer()
    fit(draw_from_every_generator, trainer=TorchTrainer, run={"callbacks": [gatherer]})
    zero, one = gatherer.metrics
    first = torch.rand(1, generator=torch.Generator().manual_seed(7)).item()
    assert zero["draws"][:3] == [random.Random(7).random(), np.random.RandomState(7).rand(), first]
    assert zero == one


@embedded_only
def test_a_worker_with_two_gpus_is_told_of_both(shared_session, fit):
    scaling = {"num_workers": 1, "use_gpu": True, "resources_per_worker": {"GPU": 2}}
    result = fit(lambda: (get_device(), get_devices()), scaling=scaling)
    first, second = torch.device("cuda:0"), torch.device("cuda:1")
    assert result.return_value == (first, [first, second])


@embedded_only
def test_torch_trains_in_the_driver_and_leaves_it_as_it_was(shared_session, fit):
    def loop():
        enable_reproducibility()
        network, optimizer = make_model()
        model = prepare_model(network)
        batches = [torch.cat([batch_for(step, 0), batch_for(step, 1)]) for step in range(STEPS)]
        for x in prepare_data_loader(DataLoader(batches, batch_size=None)):
            loss = take_step(model, optimizer, x).detach()
            distributed.all_reduce(loss)
            train.report({"loss": loss})
        return network.weight.detach(), os.environ["WORLD_SIZE"], get_devices()

    expected = weights_from_one_process()  # First, as torch's own imports set variables.
    before = dict(os.environ)
    for _ in range(2):
        weights, *rest = fit(loop, trainer=TorchTrainer, scaling={"num_workers": 0}).return_value
        torch.testing.assert_close(weights, expected)
        assert rest == ["1", [torch.device("cpu")]]
        assert dict(os.environ) == before
        assert not distributed.is_initialized()
        assert not torch.are_deterministic_algorithms_enabled()


@embedded_only
@pytest.mark.parametrize(("backend", "why"), [("nccl", "use_gpu=True"), ("cpu:glue", "'glue'")])
def test_a_backend_that_cannot_work_is_the_settings_fault(shared_session, fit, backend, why):
    with pytest.raises(train.WorkerGroupError, match=why) as caught:
        fit(lambda: None, trainer=TorchTrainer, torch_config=TorchConfig(backend), max_failures=-1)
    assert (caught.value.fault.kind, caught.value.fault.detail) == ("training_code", "settings")


def test_a_backend_config_names_its_framework_and_its_settings():
    assert (train.BackendConfig().framework, train.BackendConfig().to_dict()) == (None, {})
    settings = {"backend": "gloo", "init_method": "env", "timeout_s": 5}
    assert (TorchConfig().framework, TorchConfig(**settings).to_dict()) == ("torch", settings)


def test_a_sampler_that_draws_its_own_number_of_rows_is_known_to_be_lost():
    rows = range(8)
    samplers = [None, RandomSampler(rows), RandomSampler(rows, True), RandomSampler(rows, False, 3)]
    loaders = [DataLoader(rows, sampler=sampler) for sampler in samplers]
    assert list(map(_draws_each_row_once, loaders)) == [True, True, False, False]


def test_workers_on_two_nodes_train_one_model_through_a_death(cluster, fit):
    scaling = {"label_selector": [{"zone": "b"}, {"zone": "a"}]}

    def loop():
        node = sunglint.get_runtime_context().get_node_id()
        return node, *loop_with_a_death()

    result = fit(loop, trainer=TorchTrainer, scaling=scaling, max_failures=1)
    node, weights, local_world_size = result.return_value
    assert (node, local_world_size) == (cluster.zones["b"], 1)
    torch.testing.assert_close(weights, weights_from_one_process())
    assert type(result.metrics["loss"]) is float
    # Rank 0's broken collective may arrive first, and is not the cause.
    [reason] = [entry.reason for entry in result.timeline if entry.state == "RESTARTING"]
    assert reason.startswith("Rank 1 died")


@embedded_only
def test_a_run_that_loses_its_node_resumes_on_another(cluster, fit):
    def loop():
        node = sunglint.get_runtime_context().get_node_id()
        if train.get_checkpoint():
            return node
        with tempfile.TemporaryDirectory() as folder:
            train.report({"node": node}, train.Checkpoint.from_directory(folder))
        return threading.Event().wait()

    class NodeRemover(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            cluster.remove_node(metrics[0]["node"])

    result = fit(loop, max_failures=1, run={"callbacks": [NodeRemover()]})
    assert {result.metrics["node"], result.return_value} == set(cluster.zones.values())


def test_batches_of_any_shape_move_to_the_device():
    Pair = collections.namedtuple("Pair", "x name")
    samples = [{"pair": Pair(torch.ones(2), "a"), "list": [torch.ones(1)]}] * 2
    loader = DeviceLoader(DataLoader(samples, batch_size=2), torch.device("meta"), True)
    [batch] = loader
    assert (batch["pair"].x.device.type, batch["list"][0].device.type) == ("meta", "meta")
    assert (list(batch["pair"].name), len(loader), loader.batch_size) == (["a", "a"], 1, 2)
