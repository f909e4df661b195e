"""The device that this worker computes on. Train sets it, and Data moves batches to it."""

from __future__ import annotations

import os

_CUDA_ERROR_NOT_INITIALIZED = 3

_assigned: str | None = None


def assign(device: str | None) -> None:
    global _assigned
    _assigned = device


def current() -> str | None:
    """A name such as "cpu" or "cuda:0"; None outside a training worker."""
    return _assigned


def cuda_has_started() -> bool:
    """If so, this process has read CUDA_VISIBLE_DEVICES for good, and its forks can use no GPU.

    This asks the driver, since any library may start it, and `torch.cuda.is_available()` does
    so while `torch.cuda.is_initialized()` stays false. Asking loads and starts nothing.
    """
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    status: int = driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
    return status != _CUDA_ERROR_NOT_INITIALIZED
