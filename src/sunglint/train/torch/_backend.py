"""Joins the workers into a `torch.distributed` process group.

On one machine the ranks meet through a file and talk over loopback, so no port faces the network.
On several, they meet at a TCP store on rank 0's node address.
"""

from __future__ import annotations

import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import psutil
import torch
from torch import distributed

from sunglint.core import session
from sunglint.core.arguments import check_type
from sunglint.core.cluster import get_node_ip_address
from sunglint.core.resources import check_amount
from sunglint.train._errors import bad_setting, name_ranks
from sunglint.train._faults import FaultKind, blame
from sunglint.train._group.driver_group import DriverGroup
from sunglint.train._group.worker_group import WorkerGroup, on_one_machine
from sunglint.train._worker.context import get_context
from sunglint.train._worker.stacks import CollectiveProbe, watch_collectives
from sunglint.train.backend import Backend, BackendConfig
from sunglint.train.torch._accelerate import distribute_on_cpus
from sunglint.train.torch._preloading import correct_ranks, libraries_in_use
from sunglint.train.torch._prepare import forget_seed, get_device

_LOOPBACK = "127.0.0.1"
_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "ACCELERATE_TORCH_DEVICE"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "CUBLAS_WORKSPACE_CONFIG"),
)
"""All that training may set in a worker's environment."""
_WAITING_CODE = tuple(
    os.path.join(os.path.dirname(torch.__file__), part)
    for part in ("distributed/distributed_c10d.py", "autograd/", "nn/parallel/")
)


@dataclass
class TorchConfig(BackendConfig):
    """`backend` is "nccl" on GPUs and "gloo" otherwise. `timeout_s` bounds a collective."""

    backend: str | None = None
    init_method: str = "env"
    timeout_s: float = 1800

    # Building the first optimiser imports torch._dynamo, which takes as long as torch itself.
    _preload: ClassVar[tuple[str, ...]] = ("torch", "torch._dynamo", "sunglint.train.torch")

    def __post_init__(self) -> None:
        if self.backend is not None:
            check_type(self.backend, str, "backend")
        if self.init_method not in ("env", "tcp"):
            raise ValueError(f'init_method must be "env" or "tcp", not {self.init_method!r}.')
        if not check_amount(self.timeout_s, "timeout_s"):
            raise ValueError("timeout_s must be more than 0.")

    @property
    def backend_cls(self) -> type[Backend]:
        return TorchBackend

    @property
    def framework(self) -> str:
        return "torch"

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("backend", "init_method", "timeout_s")}

    def _modules_to_preload(self) -> tuple[str, ...]:
        return (*self._preload, *libraries_in_use())


class Rendezvous(NamedTuple):
    address: str
    port: int
    file: str | None


class TorchBackend(Backend):
    def on_start(self, worker_group: WorkerGroup, backend_config: TorchConfig) -> None:
        if isinstance(worker_group._actors, DriverGroup):
            worker_group._actors.at_stop(_undoer())
        if _uses_nccl(backend_config.backend):
            _check_a_gpu_each(worker_group)
        rendezvous = worker_group.execute_single(0, _open_rendezvous, on_one_machine(worker_group))
        worker_group.execute(
            _join_process_group, rendezvous, backend_config.backend, backend_config.timeout_s
        )
        worker_group.execute(distribute_on_cpus)


def _uses_nccl(backend: str | None) -> bool:
    """For workers that have GPUs."""
    return backend is None or "nccl" in backend.lower()


def _check_a_gpu_each(worker_group: WorkerGroup) -> None:
    # Virtual nodes are one machine, and may have been given the same GPU.
    one_machine = session.engine().capabilities.shared_disk
    holders: dict[tuple[str, str], list[int]] = {}
    for rank, at in enumerate(worker_group._actors.locations):
        if at.gpu_ids:
            holders.setdefault(("" if one_machine else at.node_id, at.gpu_ids[0]), []).append(rank)
    for (_, gpu), ranks in holders.items():
        if len(ranks) > 1:
            raise bad_setting(
                f"NCCL needs a GPU for each rank, but {name_ranks(ranks)} share GPU {gpu}. Give "
                'each worker a whole GPU, or pass torch_config=TorchConfig(backend="gloo").'
            )


def _undoer() -> Callable[[], None]:
    """Note how this process is before it trains, and return what makes it so again."""
    if distributed.is_initialized():
        raise RuntimeError(
            "num_workers=0 needs this process's default process group, which is in use. Call "
            "torch.distributed.destroy_process_group() first, or use num_workers=1."
        )
    variables = {name: os.environ.get(name) for name in _VARIABLES}
    deterministic = torch.are_deterministic_algorithms_enabled()
    benchmark = torch.backends.cudnn.benchmark

    def undo() -> None:
        for name, value in variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        forget_seed()
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic)
        torch.backends.cudnn.benchmark = benchmark
        if distributed.is_initialized():
            distributed.destroy_process_group()

    return undo


_listener: socket.socket | None = None


def _open_rendezvous(one_machine: bool) -> Rendezvous:
    global _listener
    if one_machine:
        folder = session.engine().session.temp_dir
        descriptor, file = tempfile.mkstemp(prefix="rendezvous-", dir=folder)
        os.close(descriptor)
        # The port is for libraries that read MASTER_PORT and open a store of their own.
        with socket.create_server((_LOOPBACK, 0)) as probe:
            return Rendezvous(_LOOPBACK, probe.getsockname()[1], file)
    # Bound here and handed to torch, which would listen on every interface and race for the port.
    address = get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    _listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    return Rendezvous(address, _listener.getsockname()[1], None)


def _join_process_group(rendezvous: Rendezvous, backend: str | None, timeout_s: float) -> None:
    context, device = get_context(), get_device()
    rank, size = context.get_world_rank(), context.get_world_size()
    if device.type == "cuda" and _uses_nccl(backend):
        _check_cuda()
    if backend is not None:
        _check_backend(backend, device)
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": context.get_local_rank(),
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "NODE_RANK": context.get_node_rank(),
        "MASTER_ADDR": rendezvous.address,
        "MASTER_PORT": rendezvous.port,
        "ACCELERATE_TORCH_DEVICE": device,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    correct_ranks(rank, context.get_local_rank())
    # Left alone, gloo listens on whatever the host's name resolves to.
    if interface := _interface_with(_LOOPBACK if rendezvous.file else get_node_ip_address()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if rendezvous.file:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if device.type == "cuda" and torch.cuda.is_available():
        torch.cuda.set_device(device)

    timeout = timedelta(seconds=timeout_s)
    c10d: Any = distributed  # Its stores are public, but not exported to type checkers.
    if rendezvous.file:
        store = c10d.FileStore(rendezvous.file, size)
    else:
        store = c10d.TCPStore(
            rendezvous.address,
            rendezvous.port,
            size,
            is_master=rank == 0,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=None if _listener is None else _listener.detach(),
        )
    store.set_timeout(timeout)
    # No `device_id`, as on Ray: it would change how a program's own subgroups are formed.
    distributed.init_process_group(
        backend or ("nccl" if device.type == "cuda" else "gloo"),
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
    )
    watch_collectives(CollectiveProbe(_collectives_begun, _WAITING_CODE))


def _check_cuda() -> None:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise bad_setting(
            f"use_gpu=True needs a build of torch with CUDA, and this is {torch.__version__}. "
            "Install one, or pass use_gpu=False."
        )
    if not torch.cuda.is_available():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        message = (
            f"Torch finds no GPU on {socket.gethostname()}, with CUDA_VISIBLE_DEVICES={visible!r}. "
            f"Check that nvidia-smi lists it, with a driver for CUDA {torch.version.cuda}."
        )
        raise blame(RuntimeError(message), FaultKind.SYSTEM, "GPU")


def _check_backend(backend: str, device: torch.device) -> None:
    """`backend` is one name, or a list such as "cpu:gloo,cuda:nccl"."""
    if backend.lower() == "nccl" and device.type != "cuda":
        raise bad_setting('TorchConfig(backend="nccl") needs ScalingConfig(use_gpu=True).')
    for name in (part.rpartition(":")[2] for part in backend.lower().split(",")):
        if not distributed.is_backend_available(name):
            raise bad_setting(f"TorchConfig names the backend {name!r}, which this torch lacks.")


def _interface_with(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return str(name)
    return None


def _collectives_begun() -> int | None:
    # Torch has no public form of this count. Without it, a deadlock is only warned about.
    count = getattr(distributed.group.WORLD, "_get_sequence_number_for_group", None)
    try:
        return None if count is None else int(count())
    except RuntimeError:
        return None
