"""Ray's API on an engine that needs no set-up: `import sunglint as ray`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

# Before any module fails for want of `fcntl` or a signal.
if sys.platform == "win32":
    raise ImportError("Sunglint runs on Linux and macOS. On Windows, use WSL.", name=__name__)

from sunglint import exceptions
from sunglint._timeline import timeline
from sunglint._version import __version__
from sunglint.core import ray_alias as _ray_alias
from sunglint.core.actor_class import method
from sunglint.core.actor_handle import get_actor, kill
from sunglint.core.cluster import available_resources, cluster_resources, nodes
from sunglint.core.context import get_gpu_ids, get_runtime_context
from sunglint.core.decorator import remote
from sunglint.core.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID, WorkerID
from sunglint.core.objects import cancel, get, put, wait
from sunglint.core.ray_alias import install as alias_as_ray
from sunglint.core.refs import ObjectRef, ObjectRefGenerator
from sunglint.core.session import init, is_initialized, shutdown

__all__ = [
    "ActorID",
    "JobID",
    "NodeID",
    "ObjectRef",
    "ObjectRefGenerator",
    "PlacementGroupID",
    "TaskID",
    "WorkerID",
    "__version__",
    "alias_as_ray",
    "available_resources",
    "cancel",
    "cluster_resources",
    "exceptions",
    "get",
    "get_actor",
    "get_gpu_ids",
    "get_runtime_context",
    "init",
    "is_initialized",
    "kill",
    "method",
    "nodes",
    "put",
    "remote",
    "shutdown",
    "timeline",
    "wait",
]

_LAZY_MODULES = frozenset(
    {"actor", "cluster_utils", "data", "remote_function", "runtime_context", "runtime_env"}
    | {"serve", "train", "util"}
)

if TYPE_CHECKING:
    from sunglint import actor as actor
    from sunglint import data as data
    from sunglint import serve as serve
    from sunglint import train as train
    from sunglint import util as util
else:

    def __getattr__(name: str) -> Any:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"sunglint.{name}")
        _ray_alias.refuse_missing_package(name)
        raise AttributeError(
            f"sunglint has no attribute {name!r}. "
            "docs/compatibility.md lists the parts of Ray that Sunglint provides."
        )
