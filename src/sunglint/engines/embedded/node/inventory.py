"""Turns the description of a node into its resources, filling in what it leaves out."""

from __future__ import annotations

import itertools
import re

from sunglint.core import labels
from sunglint.core.specs import NodeSpec
from sunglint.engines.embedded.node import machine
from sunglint.engines.embedded.scheduler.signals import NodeAdded

_STORE_SHARE = 0.3


class Inventory:
    def __init__(self, head: NodeSpec) -> None:
        self._memory = machine.memory()
        self.store_budget = head.object_store_memory or int(self._memory * _STORE_SHARE)
        self._models = machine.gpu_models()
        self._visible = machine.visible_gpus()
        self._gpus_given = 0
        self._has_head = False

    def describe(self, node_id: int, spec: NodeSpec) -> NodeAdded:
        gpu_ids = self._take_gpus(spec.num_gpus)
        spare_memory = max(self._memory - self.store_budget, 0)
        resources = {
            "CPU": machine.cpus() if spec.num_cpus is None else spec.num_cpus,
            "GPU": len(gpu_ids),
            "memory": spare_memory if spec.memory is None else spec.memory,
            "node:127.0.0.1": 1,
            "node:__internal_head__": 0 if self._has_head else 1,
        }
        self._has_head = True
        detected = self._model_label(gpu_ids[0]) if gpu_ids else {}
        return NodeAdded(node_id, resources | spec.resources, gpu_ids, detected | spec.labels)

    def _model_label(self, gpu_id: str) -> dict[str, str]:
        index = int(gpu_id) if gpu_id.isdigit() else 0
        # The word with a digit in it: "A100" in "NVIDIA A100-SXM4-40GB".
        if index < len(self._models) and (word := re.search(r"[A-Z]*\d\w*", self._models[index])):
            return {labels.ACCELERATOR_TYPE: word[0]}
        return {}

    def _take_gpus(self, count: int | None) -> tuple[str, ...]:
        """Nodes get different GPUs while there are any. Declared ones are numbered onwards."""
        real = self._real_gpus()
        if count is None:
            count = 0 if self._has_head else len(real)
        names = real
        # Numbers of our own would reach the real GPUs that the variable hides.
        if self._visible is not None and (self._visible or self._models) and count > len(real):
            names = self._visible
            if count > len(names):
                raise ValueError(
                    f"num_gpus is {count}, but CUDA_VISIBLE_DEVICES names {len(names)}."
                )
        numbers = range(self._gpus_given, self._gpus_given + count)
        self._gpus_given += count
        if count <= len(names):
            return tuple(names[number % len(names)] for number in numbers)
        return tuple(map(str, numbers))

    def _real_gpus(self) -> list[str]:
        """Those that CUDA would show. With MIG, there are more of them than cards."""
        cards = len(self._models)
        if self._visible is None or not cards:
            return [str(index) for index in range(cards)]
        return list(
            itertools.takewhile(lambda name: not name.isdigit() or int(name) < cards, self._visible)
        )
