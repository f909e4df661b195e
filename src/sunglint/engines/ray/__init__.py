"""The engine that runs on Ray Core. This is the only folder that imports `ray`.

Ray schedules, retries, stores and counts references. Sunglint adds three things:

- `submission` and `execution` wrap each call, so that it has Sunglint's refs, errors and identity.
- Each process has a `reporter`, which tells the driver about its calls through the job's `relay`
  actor. There the `collector` joins the reports in a `ledger`, and feeds the history's writer.
- `shipping` brings Sunglint to nodes that lack it.

Whatever Ray does not promise to keep is used through `internals` alone.
"""

from __future__ import annotations

from sunglint.core import ray_alias
from sunglint.core.engine import Engine, LocalCluster, SessionConfig
from sunglint.core.extras import require_extra
from sunglint.core.specs import NodeSpec

OLDEST_RAY = (2, 61)


def connect(config: SessionConfig) -> Engine:
    _check_ray()
    from sunglint.engines.ray import launch

    return launch.connect(config)


def start_cluster(head: NodeSpec) -> LocalCluster:
    _check_ray()
    from sunglint.engines.ray.local_cluster import RayCluster

    return RayCluster(head)


def _check_ray() -> None:
    if ray_alias.is_installed():
        raise RuntimeError(ray_alias.RAY_ENGINE_REFUSAL)
    require_extra("ray", "ray")
    import ray
    from packaging.version import Version

    if Version(ray.__version__).release < OLDEST_RAY:
        oldest = ".".join(map(str, OLDEST_RAY))
        raise RuntimeError(
            f"Sunglint needs Ray {oldest} or newer, and this is Ray {ray.__version__}. "
            f'Run pip install "ray>={oldest}" here and on every node.'
        )
