"""Training, transfer, pools and replicas on real GPUs."""

import os
import signal
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import sunglint
from sunglint import data, serve, train
from sunglint.core.device import cuda_has_started

pytestmark = [pytest.mark.usefixtures("machine_session"), pytest.mark.timeout(300)]
one_gpu, two_gpus = pytest.mark.gpus(1), pytest.mark.gpus(2)
slow_rehearsal = pytest.mark.skipif(
    not os.environ.get("SUNGLINT_TEST_REHEARSE"),
    reason="a GPU test's slow rehearsal on the CPU; set SUNGLINT_TEST_REHEARSE=1",
)
CUDA = pytest.param("cuda", marks=one_gpu)
on_each_kind = pytest.mark.parametrize("kind", [pytest.param("cpu", marks=slow_rehearsal), CUDA])

STEPS = 4


def identify(device):
    """The name of the physical device, which is the same in every process."""
    import torch

    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def make_model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Linear(4, 1, dtype=torch.float64)


def rows_of(step):
    import torch

    return torch.randn(8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(step))


def take_step(model, x):
    model.zero_grad()
    (model(x) - 1).square().mean().backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad


def loop_with_a_death():
    import torch

    from sunglint.train.torch import get_device, prepare_data_loader, prepare_model

    context, device = train.get_context(), get_device()
    rank, size = context.get_world_rank(), context.get_world_size()
    network, first = make_model(), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            first, state = torch.load(Path(folder, "state.pt"), map_location="cpu")
        network.load_state_dict(state)
    model = prepare_model(network)
    rows = torch.cat([rows_of(step) for step in range(first, STEPS)])
    loader = torch.utils.data.DataLoader(
        rows, 8 // size, num_workers=1, pin_memory=device.type == "cuda"
    )
    for step, x in enumerate(prepare_data_loader(loader), first):
        assert x.device == network.weight.device == device
        if (step, first, rank) == (2, 0, size - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        take_step(model, x)
        with tempfile.TemporaryDirectory() as folder:
            torch.save((step + 1, network.state_dict()), Path(folder, "state.pt"))
            saved = train.Checkpoint.from_directory(folder)
            train.report({}, checkpoint=saved if rank == 0 else None)
    assert device.type == "cpu" or torch.cuda.current_device() == device.index
    ranks = [None] * size
    torch.distributed.all_gather_object(ranks, (network.weight.tolist(), identify(device)))
    return first, torch.distributed.get_backend(), ranks


@pytest.mark.parametrize(
    ("workers", "share", "backend", "devices"),
    [
        pytest.param(2, 0, "gloo", 1, id="cpu", marks=slow_rehearsal),
        pytest.param(1, 1, "nccl", 1, id="nccl-alone", marks=one_gpu),
        pytest.param(2, 0.5, "gloo", 1, id="gloo-on-halves", marks=one_gpu),
        pytest.param(2, 1, "nccl", 2, id="nccl", marks=two_gpus),
    ],
)
def test_workers_train_one_model_through_a_death(fit, workers, share, backend, devices):
    from sunglint.train.torch import TorchConfig, TorchTrainer

    held = {"GPU": share} if share else None
    first, used, ranks = fit(
        loop_with_a_death,
        trainer=TorchTrainer,
        scaling={"num_workers": workers, "use_gpu": bool(share), "resources_per_worker": held},
        torch_config=TorchConfig("gloo" if share == 0.5 else None),
        max_failures=1,
    ).return_value
    expected = make_model()
    for step in range(STEPS):
        take_step(expected, rows_of(step))
    assert (first > 0, used, len({name for _, name in ranks})) == (True, backend, devices)
    np.testing.assert_allclose([w for w, _ in ranks], [expected.weight.tolist()] * workers)


@two_gpus
def test_a_collate_function_runs_on_its_own_ranks_gpu(fit):
    from sunglint.train.torch import TorchTrainer, get_device

    def loop():
        import torch

        def collate(batch):
            return {"id": torch.as_tensor(batch["id"]), "gpu": torch.cuda.current_device()}

        shard, device = train.get_dataset_shard("train"), get_device()
        batches = shard.iter_torch_batches(batch_size=2, collate_fn=collate, pin_memory=True)
        places = [(batch["id"].device, batch["gpu"]) for batch in batches]
        assert places == [(device, device.index)] * 2

    fit(loop, trainer=TorchTrainer, scaling={"use_gpu": True}, datasets={"train": data.range(8)})


@pytest.mark.parametrize("kind", ["cpu", CUDA])
@pytest.mark.parametrize("pins", [False, True], ids=["pageable", "pinned"])
@pytest.mark.parametrize("source", ["loader", "dataset"])
def test_batches_arrive_whole_while_the_device_lags_behind(kind, pins, source):
    import torch

    from sunglint.train.torch._prepare import DeviceLoader

    count, width = 16, 1_000_000 if kind == "cuda" else 10
    rows = np.arange(count, dtype=np.int32)[:, None].repeat(width, axis=1)
    if source == "dataset":
        dataset = data.from_numpy(rows)
        batches = dataset.iter_torch_batches(batch_size=1, device=kind, pin_memory=pins)
    else:
        loader = torch.utils.data.DataLoader(
            [{"data": row} for row in rows], pin_memory=pins and kind == "cuda"
        )
        batches = DeviceLoader(loader, torch.device(kind), True)
    early, late = [], []
    for batch in batches:
        assert batch["data"].device.type == kind
        early.append(batch["data"].sum())  # Wrong if this does not wait for the copy.
        if kind == "cuda":
            torch.cuda._sleep(20_000_000)
        late.append(batch["data"].sum())  # Wrong if the memory has gone to a later batch.
    expected = [number * width for number in range(count)]
    assert (torch.stack(early).tolist(), torch.stack(late).tolist()) == (expected, expected)


class Doubler:
    """Notes its device in a file named for its pid, and works once there are two such."""

    def __init__(self, kind, folder):
        import torch

        self.folder, self.factor = folder, torch.tensor(2, device=kind)
        assert kind == "cpu" or torch.cuda.device_count() == 1
        (folder / str(os.getpid())).write_text(identify(self.factor.device))

    def __call__(self, batch):
        while len(devices_in(self.folder)) < 2:
            time.sleep(0.01)
        return {"id": (self.factor.new_tensor(batch["id"]) * self.factor).cpu().numpy()}


def devices_in(folder):
    return [name for file in folder.iterdir() if (name := file.read_text())]


@on_each_kind
def test_two_actors_of_a_pool_compute_on_half_a_gpu_each(kind, tmp_path):
    doubled = data.range(8, override_num_blocks=8).map_batches(
        Doubler,
        fn_constructor_args=(kind, tmp_path),
        compute=data.ActorPoolStrategy(size=2),
        num_gpus=0.5 if kind == "cuda" else None,
        batch_size=1,
    )
    assert sorted(row["id"] for row in doubled.take_all()) == list(range(0, 16, 2))
    first, second = devices_in(tmp_path)
    assert first == second


@on_each_kind
def test_two_replicas_compute_on_half_a_gpu_each(kind, tmp_path):
    options = {"num_gpus": 0.5} if kind == "cuda" else {}
    deployment = serve.deployment(Doubler).options(num_replicas=2, ray_actor_options=options)
    serve.start(proxy_location="Disabled")
    try:
        handle = serve.run(deployment.bind(kind, tmp_path), route_prefix=None)
        assert handle.remote({"id": [1, 2]}).result()["id"].tolist() == [2, 4]
    finally:
        serve.shutdown()
    first, second = devices_in(tmp_path)
    assert first == second


@one_gpu
def test_every_gpu_works_in_a_session_begun_after_the_driver_started_cuda():
    import torch

    def compute():
        started = cuda_has_started()
        total = torch.ones(3, device="cuda").sum()
        return started, cuda_has_started(), total.item(), identify(total.device)

    @sunglint.remote(num_cpus=0, num_gpus=1, _preload=["torch"])
    class Actor:
        def call(self):
            return compute()

    compute()
    sunglint.shutdown()
    sunglint.init(num_cpus=4)
    count = torch.cuda.device_count()
    assert sunglint.cluster_resources()["GPU"] == count
    actors = [Actor.remote() for _ in range(count)]
    names = [identify(torch.device("cuda", index)) for index in range(count)]
    found = sunglint.get([actor.call.remote() for actor in actors])
    for actor in actors:
        sunglint.kill(actor)
    assert sorted(found) == [(False, True, 3, name) for name in sorted(names)]
