"""Moving batches. The "meta" device and recording streams stand in for a GPU and its streams."""

import collections
import contextlib
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from sunglint import data
from sunglint.core import torch_transfer
from sunglint.train.torch._prepare import DeviceLoader

META = torch.device("meta")


@pytest.fixture
def steps(monkeypatch):
    """What is asked of the streams, in order."""
    steps, events = [], iter("ab")

    @contextlib.contextmanager
    def on(stream):
        yield
        steps.append(f"copy on {stream.name}")

    side = types.SimpleNamespace(name="side", device=META, record_event=lambda: next(events))
    main = types.SimpleNamespace(name="main", wait_event=lambda e: steps.append(f"await {e}"))
    cuda = types.SimpleNamespace(stream=on, current_stream=lambda _: main)
    monkeypatch.setattr(torch_transfer, "_cuda", cuda)
    monkeypatch.setattr(torch_transfer, "_copy_stream", lambda _: side)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda _, stream: steps.append(f"keep for {stream.name}")
    )
    return steps


def test_a_batch_keeps_its_shape_and_the_original_stays_where_it_was():
    packed = pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    batch = collections.UserDict(
        packed=packed, frozen=types.MappingProxyType({"x": torch.ones(1)}), size=torch.Size([2])
    )
    moved = torch_transfer.move(batch, META)
    assert type(moved) is collections.UserDict
    assert [each.is_meta for each in moved["packed"]] == [True, False, True, True]
    assert moved["frozen"]["x"].is_meta
    assert moved["size"] is batch["size"]
    assert batch["packed"] is packed


def test_a_loaders_batch_is_sent_a_step_ahead_and_awaited_before_its_use(steps):
    loader = DeviceLoader(DataLoader(range(3), batch_size=2), torch.device("cuda:0"), True)
    assert isinstance(loader, DataLoader)
    for batch in loader:
        steps.append(f"use {len(batch)} on {batch.device}")
    assert steps == [
        *("copy on side", "await a", "keep for main", "copy on side", "use 2 on meta"),
        *("await b", "keep for main", "use 1 on meta"),
    ]


def test_a_datasets_batch_is_awaited_before_its_use_and_needs_a_gpu(session, steps, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="cuda:1, because torch finds no GPU"):
        data.range(1).iter_torch_batches(device="cuda:1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    for batch in data.range(2).iter_torch_batches(device="cuda:1"):
        steps.append(f"use {len(batch['id'])} on {batch['id'].device}")
    assert steps == ["copy on side", "await a", "keep for main", "use 2 on meta"]
