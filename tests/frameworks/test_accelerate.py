"""A plain Accelerate loop in a TorchTrainer, with no setting for CPUs."""

import importlib.util
import os
import signal
import sys
import tempfile

import pytest
import torch
from accelerate import Accelerator, PartialState
from torch.utils.data import DataLoader

from sunglint import train
from sunglint.train.torch import TorchTrainer

ROWS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
EPOCHS = 3


def make_model():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


def weights_from_one_process(batches):
    model, optimizer = make_model()
    for x in batches * EPOCHS:
        optimizer.zero_grad()
        loss_of(model, x).backward()
        optimizer.step()
    return model.weight[0].tolist()


def loop():
    PartialState()  # As libraries do, before the loop's own Accelerator.
    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*make_model(), DataLoader(ROWS, batch_size=4))
    first = 0
    if checkpoint := train.get_checkpoint():
        accelerator.load_state(checkpoint.path)
        first = int(os.path.basename(checkpoint.path)) + 1
    for epoch in range(first, EPOCHS):
        for x in loader:
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, x))
            optimizer.step()
            if (epoch, accelerator.process_index, first) == (1, 1, 0):
                os.kill(os.getpid(), signal.SIGKILL)
        with tempfile.TemporaryDirectory() as folder:
            accelerator.save_state(folder)
            train.report({}, train.Checkpoint(folder), checkpoint_dir_name=str(epoch))
    return first, accelerator.gather(accelerator.unwrap_model(model).weight.detach()).tolist()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
def test_accelerate_trains_one_model_and_resumes_after_a_kill(shared_session, fit):
    result = fit(loop, trainer=TorchTrainer, max_failures=1)
    first, (zero, one) = result.return_value

    assert first == 1
    assert zero == one
    assert zero == pytest.approx(weights_from_one_process([ROWS[:8], ROWS[8:]]), abs=1e-5)
    assert zero != pytest.approx(weights_from_one_process([ROWS[:4], ROWS[8:12]]), abs=0.01)
    assert {"random_states_0.pkl", "random_states_1.pkl"} <= set(os.listdir(result.checkpoint.path))


@pytest.mark.timeout(400)
@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
def test_a_loop_that_is_the_first_to_import_accelerate_gets_one_group(
    shared_session, fit, monkeypatch
):
    # As in a driver that has not imported it.
    monkeypatch.setattr("sunglint.train.torch._backend.libraries_in_use", tuple)

    def loop():
        assert importlib.util.find_spec("accelerate")  # A mere probe changes nothing.
        assert "accelerate" not in sys.modules
        import accelerate

        rank = accelerate.PartialState().process_index
        return accelerate.Accelerator().gather(torch.tensor([rank])).tolist()

    assert fit(loop, trainer=TorchTrainer).return_value == [0, 1]
