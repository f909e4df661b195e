"""Which GPUs replicas are given. The GPUs are declared, so nothing computes on one."""

import os
import signal

import pytest

import sunglint
from sunglint import serve


@serve.deployment
class Reporter:
    def __init__(self, folder):
        (folder / str(os.getpid())).write_text(os.environ["CUDA_VISIBLE_DEVICES"])


@pytest.fixture
def deploy(shared_session, tmp_path, eventually):
    """`deploy(name, replicas, share)` returns a function that gives each replica's GPU by pid."""

    def deploy(name, replicas, share):
        (folder := tmp_path / name).mkdir()
        options = {"num_cpus": 0, "num_gpus": share}
        deployment = Reporter.options(num_replicas=replicas, ray_actor_options=options)
        serve.run(deployment.bind(folder), name=name, route_prefix=None)
        return lambda: {int(file.name): file.read_text() for file in folder.iterdir()}

    serve.start(proxy_location="Disabled")
    yield deploy
    serve.shutdown()
    eventually(lambda: sunglint.available_resources().get("GPU") == 2)


@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
def test_two_halves_share_a_gpu_and_leave_the_other_whole(deploy):
    halves, whole = deploy("halves", 2, 0.5), deploy("whole", 1, 1)
    [gpu] = whole().values()
    assert list(halves().values()) == [{"0": "1", "1": "0"}[gpu]] * 2


def test_shares_that_exceed_a_gpu_get_one_each_and_a_killed_replicas_is_used_again(
    deploy, eventually
):
    gpus = deploy("most", 2, 0.6)
    before = gpus()
    assert sorted(before.values()) == ["0", "1"]
    os.kill(victim := min(before), signal.SIGKILL)
    new = eventually(lambda: [gpu for pid, gpu in gpus().items() if gpu and pid not in before])
    assert new == [before[victim]]
