"""Real FullyShardedDataParallel: over gloo on CPUs, and over NCCL where there are two GPUs."""

import pytest
import torch

from sunglint import train
from sunglint.train.torch import TorchTrainer, get_device, prepare_model

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def train_on(model, ranks, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(4):
        seeds = [torch.Generator().manual_seed(2 * step + rank) for rank in ranks]
        x = torch.cat([torch.randn(8, 4, generator=seed) for seed in seeds]).to(device)
        optimizer.zero_grad()
        (model(x) - x[:, :2]).square().mean().backward()
        optimizer.step()
    return model


def loop():
    from torch.distributed import fsdp

    with pytest.raises(ValueError, match="parallel_strategy='simple_fsdp'"):
        prepare_model(make_model(), parallel_strategy="simple_fsdp")
    policy = fsdp.wrap.ModuleWrapPolicy({torch.nn.Linear})
    model = prepare_model(
        make_model(),
        parallel_strategy="fsdp",
        parallel_strategy_kwargs={"auto_wrap_policy": policy},
    )
    train_on(model, [train.get_context().get_world_rank()], get_device())
    assert [parameter.numel() for parameter in model.parameters()] == [40 // 2, 18 // 2]
    # The usual way to save, which on a CPU crashes a bare FSDP.
    whole = fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    with model.state_dict_type(model, fsdp.StateDictType.FULL_STATE_DICT, whole):
        return model.state_dict()


@pytest.mark.parametrize("use_gpu", [False, pytest.param(True, marks=two_gpus)])
def test_two_ranks_each_hold_half_of_one_model_and_train_it_on_all_rows(session, fit, use_gpu):
    weights = fit(loop, trainer=TorchTrainer, scaling={"use_gpu": use_gpu}).return_value

    torch.testing.assert_close(dict(weights), dict(train_on(make_model(), [0, 1]).state_dict()))
    assert not torch.allclose(weights["0.weight"], train_on(make_model(), [0])[0].weight)
