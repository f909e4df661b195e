"""Gives each worker a port, and the list of its peers, for LightGBM's own network.

LightGBM binds its port itself, once training begins. So that nothing takes the port meanwhile,
a socket that does not listen holds it until the loop asks for `get_network_params()`.
"""

from __future__ import annotations

import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from lightgbm.basic import LightGBMError

from sunglint import train
from sunglint.train._boosting import LOOPBACK
from sunglint.train._errors import add_note, bad_setting
from sunglint.train._group.worker_group import on_one_machine
from sunglint.train.backend import Backend, BackendConfig
from sunglint.util import get_node_ip_address

if TYPE_CHECKING:
    from sunglint.train.callback import WorkerGroup

logger = logging.getLogger("sunglint.train")

_ALONE = [(LOOPBACK, 12400)]
"""With one machine, LightGBM opens no port."""


@dataclass
class LightGBMConfig(BackendConfig):
    """Prepares what `get_network_params()` returns. It has no settings."""

    _preload: ClassVar[tuple[str, ...]] = ("lightgbm", "sunglint.train.lightgbm")

    @property
    def backend_cls(self) -> type[Backend]:
        return LightGBMBackend

    @property
    def train_func_context(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        return _around_the_loop

    @property
    def framework(self) -> str:
        return "lightgbm"


class LightGBMBackend(Backend):
    def on_start(self, worker_group: WorkerGroup, backend_config: LightGBMConfig) -> None:
        if len(worker_group) > 1:
            addresses = worker_group.execute(_hold_port, on_one_machine(worker_group))
            worker_group.execute(_remember_addresses, addresses)


@dataclass
class Loop:
    """What is known of the training loop that runs in this process."""

    asked_for_network: bool = False
    has_warned: bool = False
    at_return: Callable[[], None] | None = None

    def warn_of_separate_models(self, cause: str) -> None:
        if not self.has_warned and train.get_context().get_world_size() > 1:
            self.has_warned = True
            train.annotate(
                f"Each worker trains a model of its own, on its shard alone, because {cause}. To "
                'train one model, add {"tree_learner": "data_parallel", "pre_partition": True, '
                "**get_network_params()} to LightGBM's parameters.",
                "warning",
            )


_loop: Loop | None = None
_holder: socket.socket | None = None
_addresses = _ALONE


def current_loop() -> Loop | None:
    return _loop


def get_network_params() -> dict[str, Any]:
    """The parameters that connect this worker to the others, for one call of `lightgbm.train`.

    Set "tree_learner" too, usually to "data_parallel". Outside a LightGBMTrainer's loop, this
    warns and returns {}.
    """
    if _loop is None:
        logger.warning(
            "get_network_params() returns {}, since this is not a LightGBMTrainer's training loop."
        )
        return {}
    _loop.asked_for_network = True
    if _holder is not None:
        _holder.close()
    return {
        "num_machines": len(_addresses),
        "local_listen_port": _addresses[train.get_context().get_world_rank()][1],
        "machines": ",".join(f"{host}:{port}" for host, port in _addresses),
    }


def _hold_port(one_machine: bool) -> tuple[str, int]:
    global _holder
    host = LOOPBACK if one_machine else get_node_ip_address()
    if ":" in host:
        raise bad_setting(f"LightGBM needs IPv4 between nodes, and this node's address is {host}.")
    _holder = socket.socket()
    _holder.bind(("", 0))  # LightGBM will want the port on every interface.
    return host, _holder.getsockname()[1]


def _remember_addresses(addresses: list[tuple[str, int]]) -> None:
    global _addresses
    _addresses = addresses


@contextlib.contextmanager
def _around_the_loop() -> Iterator[None]:
    global _loop
    loop = _loop = Loop()
    try:
        yield
        if loop.at_return is not None:
            loop.at_return()
        if not loop.asked_for_network:
            loop.warn_of_separate_models("the loop never called get_network_params()")
    except LightGBMError as error:
        if "Binding port" in str(error):
            add_note(
                error,
                "LightGBM cannot use its port twice, so a loop can train only one distributed "
                "model. If this was the first, another program took the port after "
                "get_network_params() let it go: call that just before lightgbm.train.",
            )
        raise
    finally:
        _loop = None
