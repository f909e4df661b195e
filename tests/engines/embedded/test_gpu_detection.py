"""GPU detection, against a stand-in for NVIDIA's management library that is really loaded."""

import ctypes
import os
import shutil
import subprocess

import pytest

from sunglint.core.specs import NodeSpec
from sunglint.engines.embedded.node import machine
from sunglint.engines.embedded.node.inventory import Inventory

LIBRARY = """
#include <stdio.h>
static char *names[] = {"NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB", "Tesla T4"};
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, char **device) { *device = names[i]; return 0; }
int nvmlDeviceGetName(char *device, char *name, unsigned size) {
    snprintf(name, size, "%s", device);
    return 0;
}
"""


@pytest.fixture(autouse=True)
def three_gpus(tmp_path, monkeypatch):
    if not shutil.which("cc") and not os.environ.get("CI"):
        pytest.skip("needs cc")
    path, load = tmp_path / "nvml.so", ctypes.CDLL
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=LIBRARY, text=True, check=True)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(str(path)))
    monkeypatch.setattr(machine, "_NVIDIA_GPUS", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "gpu_ids", "model"),
    [
        (None, ("0", "1", "2"), "A100"),
        ("2", ("2",), "T4"),
        ("1, 0", ("1", "0"), "A100"),
        ("0,-1,1", ("0",), "A100"),
        ("", (), None),
        ("2,3,0", ("2",), "T4"),
        ("MIG-a,MIG-b,MIG-c,MIG-d", ("MIG-a", "MIG-b", "MIG-c", "MIG-d"), "A100"),
    ],
)
def test_the_head_gets_the_visible_gpus_and_their_model(monkeypatch, visible, gpu_ids, model):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    node = Inventory(NodeSpec()).describe(1, NodeSpec())
    assert (node.gpu_ids, node.resources["GPU"]) == (gpu_ids, len(gpu_ids))
    assert node.labels.get("ray.io/accelerator-type") == model


def test_virtual_nodes_get_different_gpus_even_when_the_head_has_none():
    inventory = Inventory(NodeSpec(num_gpus=0))
    nodes = [inventory.describe(i, NodeSpec(num_gpus=count)) for i, count in enumerate([0, 2, 1])]
    assert [node.gpu_ids for node in nodes] == [(), ("0", "1"), ("2",)]
    assert [node.labels.get("ray.io/accelerator-type") for node in nodes] == [None, "A100", "T4"]


@pytest.mark.parametrize("visible", ["", "-1", "2"])
def test_declaring_more_gpus_does_not_reach_hidden_ones(monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(ValueError, match="num_gpus is 2, but CUDA_VISIBLE_DEVICES names"):
        Inventory(NodeSpec()).describe(1, NodeSpec(num_gpus=2))
