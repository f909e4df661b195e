"""Virtual nodes: joining, draining and leaving."""

from __future__ import annotations

from sunglint.core import labels
from sunglint.core.engine import NodeInfo
from sunglint.core.resources import UNITS, resource_tuple
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import groups, journal, objects, signals, tasks, workers
from sunglint.engines.embedded.scheduler.capacity import Pool, to_amounts, to_units
from sunglint.engines.embedded.scheduler.model import Client, Node
from sunglint.engines.embedded.scheduler.state import State
from sunglint.history.events import NodeUsage


def add(state: State, event: signals.NodeAdded) -> None:
    total = dict(to_units(resource_tuple(event.resources)))
    pool = Pool(event.node_id, total, dict.fromkeys(event.gpu_ids, UNITS))
    all_labels = event.labels | {labels.NODE_ID: wire.hex_id(event.node_id)}
    node = state.nodes[event.node_id] = Node(event.node_id, pool, all_labels, state.wall)
    _changed(state, node)


def on_remove(state: State, client: Client, request: wire.RemoveNode) -> None:
    node = state.nodes.get(request.id)
    if node is None:
        state.refuse(client, request, "ValueError", f"There is no node {wire.hex_id(request.id)}.")
        return
    if node.id == next(iter(state.nodes)):
        text = "The head node cannot be removed or drained. Shut the cluster down instead."
        state.refuse(client, request, "ValueError", text)
        return
    if request.notice_s is None:
        _lose(state, node)
    elif node.accepts_work:
        node.drain_deadline = state.wall + request.notice_s
        state.after(request.notice_s, _lose, node)
        for worker in state.leased.values():
            if worker.launch.node_id == node.id and len(worker.tasks) > 1:
                tasks.recall(state, worker)
        _changed(state, node, "It announced its preemption.")
    state.reply(client, request)


def _lose(state: State, node: Node) -> None:
    if not node.alive:
        return
    node.alive = False
    preempted = node.drain_deadline is not None
    fate = "preempted" if preempted else "removed"
    why = wire.Failure(
        "NodeDiedError", f"its node {wire.hex_id(node.id)} was {fate}", preempted=preempted
    )
    for worker in state.workers.values():
        if worker.launch.node_id == node.id:
            workers.kill(state, worker, why)
    groups.on_node_lost(state, node.id)
    _changed(state, node, f"It was {fate}.")


def _changed(state: State, node: Node, message: str | None = None) -> None:
    journal.node(state, node, message)
    state.layout_changed()
    state.should_dispatch = True
    waiters, state.node_waiters = state.node_waiters, []
    for client, object_id in waiters:
        objects.resolve(state, object_id, tasks.NONE, client)


def on_await(state: State, client: Client, message: wire.AwaitNodes) -> None:
    objects.create(state, client, message.id)
    state.node_waiters = [each for each in state.node_waiters if each[1] in state.entries]
    state.node_waiters.append((client, message.id))


def usage(state: State) -> list[NodeUsage]:
    usages = [NodeUsage(n.id, to_amounts(n.pool.free)) for n in state.nodes.values() if n.alive]
    head, store = usages[0], state.segments
    head.object_store_bytes, head.spilled_bytes = store.in_memory, store.on_disk
    head.object_count = len(state.entries)
    return usages


def describe(state: State) -> list[NodeInfo]:
    infos = [
        NodeInfo(
            wire.hex_id(node.id),
            node.alive,
            "127.0.0.1",
            state.hostname,
            to_amounts(node.pool.total),
            to_amounts(node.pool.free),
            node.labels,
            node.drain_deadline,
        )
        for node in state.nodes.values()
    ]
    # There is one store, which the head node stands for.
    store = state.segments
    infos[0].total["object_store_memory"] = float(store.budget)
    infos[0].available["object_store_memory"] = float(store.budget - store.in_memory)
    return infos
