"""What this machine, or the container that we are in, really has."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_CGROUP_ROOT = "/sys/fs/cgroup"
_NVIDIA_GPUS = "/proc/driver/nvidia/gpus"


def cpus() -> int:
    """The least of the affinity mask and the cgroup quota, and at least 1."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [float(count or 1)]
    for folder in _cgroups("cpu"):
        quota = _read(f"{folder}/cpu.max").split() or [
            _read(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(quota) == 2 and all(part.isdigit() for part in quota):
            limits.append(int(quota[0]) / int(quota[1]))
    return max(1, int(min(limits)))


def memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups("memory"):
        limit = _read(f"{folder}/memory.max") or _read(f"{folder}/memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory: in our cgroup, or else anywhere."""
    own = next(_cgroups("memory"), "")
    text = _read(f"{own}/memory.events") or _read(f"{own}/memory.oom_control")
    for line in (text or _read("/proc/vmstat")).splitlines():
        if line.startswith("oom_kill "):
            return int(line.split()[1])
    return 0


def visible_gpus() -> list[str] | None:
    """The names in CUDA_VISIBLE_DEVICES, or None if it is not set."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return None
    names = [name.strip() for name in visible.split(",")]
    # CUDA stops at the first entry that names no device, such as -1.
    valid = (name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in names)
    return names[: next((i for i, ok in enumerate(valid) if not ok), len(names))]


def gpu_models() -> list[str]:
    """The model of each NVIDIA GPU, such as "NVIDIA A100-SXM4-40GB"."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg", _NVIDIA_GPUS))):
        return []
    # /proc lists the host's GPUs even in a container that was given only some of them.
    import ctypes

    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2() != 0:
        return []
    count, handle, name = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    models = []
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0:
            nvml.nvmlDeviceGetName(handle, name, len(name))
            models.append(name.value.decode())
    nvml.nvmlShutdown()
    return models


def _cgroups(controller: str) -> Iterator[str]:
    """Our cgroup's folder, then each one above it: a limit on any of them binds us."""
    entries = [line.split(":", 2) for line in _read("/proc/self/cgroup").splitlines()]
    version_1 = [entry for entry in entries if controller in entry[1].split(",")]
    for _, controllers, path in version_1 or [entry for entry in entries if not entry[1]]:
        root = f"{_CGROUP_ROOT}/{controller}" if controllers else _CGROUP_ROOT
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts), -1, -1):
            if os.path.isdir(folder := "/".join([root, *parts[:depth]])):
                yield folder


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read().strip()
    return ""
