"""Finds a process of this session by its role, and stops it where it is."""

import contextlib

import psutil

from sunglint.util import state
from tests.faults import family
from tests.faults.promises import wait_until_none

NOTED = (
    "task worker",
    "pool actor",
    "Data driver",
    "train worker",
    "Train driver",
    "replica",
)
"""The roles in which the user's code runs, and so says who it is."""
ACTORS = {
    "ingress": "ServeIngress",
    "Serve controller": "ServeController",
    "split coordinator": "SplitCoordinator",
    "sharing coordinator": "SharingCoordinator",
}
ROLES = (*NOTED, *ACTORS, "any worker")


class Victims:
    def __init__(self, scene, chance):
        self._scene, self._chance = scene, chance
        self._roles = {}
        scene.listeners.append(self._hear)

    def seize(self, role):
        """Wait for a process that has this role, and return it frozen."""
        caught = []

        def try_one():
            if candidates := self._living(role):
                process = self._chance.choice(candidates)
                with contextlib.suppress(psutil.NoSuchProcess):
                    freeze(process)
                    if role != "task worker" or process in self._living(role):
                        return caught.append(process)
                    process.resume()  # Its task has ended.
            return f"there is no {role}"

        wait_until_none(try_one)
        return caught[0]

    def _hear(self, note):
        if note["kind"] == "role":
            self._roles[note["pid"]] = note["role"], note.get("born")

    def _living(self, role):
        self._scene.catch_up()
        if role in NOTED:
            noted = {pid: born for pid, (has, born) in self._roles.items() if has == role}
            found = {pid: family.member(pid, born) for pid, born in noted.items()}
            for pid in [pid for pid, process in found.items() if not process]:
                del self._roles[pid]
            return list(filter(None, found.values()))
        if role in ACTORS:
            rows = state.list_actors(
                filters=[("class_name", "=", ACTORS[role]), ("state", "=", "ALIVE")]
            )
        else:
            rows = state.list_workers(filters=[("is_alive", "=", True)], limit=None)
        return list(filter(None, (family.member(row.pid) for row in rows if row.pid)))


def freeze(process):
    def still_running():
        stopped = not family.is_alive(process) or process.status() == psutil.STATUS_STOPPED
        return not stopped and f"{family.describe(process)} has not stopped"

    process.suspend()
    wait_until_none(still_running)
