"""The engine for one machine. This module is its `EngineModule`."""

from __future__ import annotations

from sunglint.core.engine import Engine, LocalCluster, SessionConfig
from sunglint.core.specs import NodeSpec
from sunglint.engines.embedded import launcher


def connect(config: SessionConfig) -> Engine:
    link = _find(config)
    if link is not None and (given := _node_arguments(config)):
        link.channel.close()
        raise ValueError(
            f"init() is joining a running session, so it cannot set {', '.join(given)}. Leave "
            'that out, or pass address="local" for a session of this program\'s own.'
        )
    link = link or launcher.start_session(
        config.node, temp_dir=config.temp_dir, metrics_port=config.metrics_port
    )
    # Imported only now, while the node is starting.
    from sunglint.engines.embedded.client.driver import DriverEngine

    return DriverEngine(link, config)


def start_cluster(head: NodeSpec) -> LocalCluster:
    from sunglint.engines.embedded.client.admin import Admin

    return Admin(launcher.start_session(head, can_grow=True))


def _find(config: SessionConfig) -> launcher.Link | None:
    if config.address == "local":
        return None
    if config.address is None:
        return launcher.find_session(persistent_only=True)
    if config.address != "auto":
        return launcher.join_session(config.address)
    if link := launcher.find_session():
        return link
    raise ConnectionError(
        'init(address="auto") found no running session. Run `sunglint start` first, or call '
        "init() with no address."
    )


def _node_arguments(config: SessionConfig) -> list[str]:
    values = {name: getattr(config.node, name) for name in config.node.__struct_fields__}
    values["metrics_export_port"] = config.metrics_port
    return [name for name, value in values.items() if value not in (None, {})]
