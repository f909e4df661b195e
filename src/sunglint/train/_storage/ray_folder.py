"""Reads the index of a run that Ray Train wrote. Ray's own files are never changed."""

from __future__ import annotations

import msgspec

from sunglint.core.storage.location import Location
from sunglint.train._storage.index import Entry, Index, ValidationRequest, decode
from sunglint.train._storage.layout import check_checkpoint_name
from sunglint.train._storage.metric_values import Metrics

RAYS_INDEX = "checkpoint_manager_snapshot.json"


class _Listed(msgspec.Struct):
    checkpoint_dir_name: str
    metrics: Metrics

    def __post_init__(self) -> None:
        check_checkpoint_name(self.checkpoint_dir_name, "A checkpoint's name")


class _Snapshot(msgspec.Struct):
    checkpoint_results: list[_Listed]
    """Worst first."""
    latest_checkpoint_result: _Listed | None = None
    checkpoint_report_indices: list[int] = []
    pending_training_results: list[_Listed] = []
    pending_validation_specs: list[bool | ValidationRequest] = []
    validated_checkpoint_dir_names: list[str] = []
    timed_out_validation_checkpoint_dir_names: list[str] = []
    failed_validation_checkpoint_dir_names: list[str] = []


def read_rays_index(folder: Location) -> Index:
    file = folder / RAYS_INDEX
    snapshot = decode(file, file.read(), _Snapshot)
    reported = dict(enumerate(snapshot.checkpoint_report_indices))
    in_order = sorted(enumerate(snapshot.checkpoint_results), key=lambda x: reported.get(x[0], 0))
    listed = [each for _, each in in_order]
    if snapshot.latest_checkpoint_result is not None:
        listed.append(snapshot.latest_checkpoint_result)
    # Ray lists a name once for each time that it was used, and the folder holds the last.
    metrics: dict[str, Metrics] = {}
    for each in listed:
        metrics.pop(each.checkpoint_dir_name, None)
        metrics[each.checkpoint_dir_name] = each.metrics
    asked = zip(snapshot.pending_training_results, snapshot.pending_validation_specs, strict=False)
    requests = {
        each.checkpoint_dir_name: ValidationRequest() if spec is True else spec
        for each, spec in asked
        if spec is not False
    }
    statuses = (
        dict.fromkeys(snapshot.validated_checkpoint_dir_names, "VALIDATED")
        | dict.fromkeys(snapshot.timed_out_validation_checkpoint_dir_names, "VALIDATION_TIMEOUT")
        | dict.fromkeys(snapshot.failed_validation_checkpoint_dir_names, "VALIDATION_FAILED")
        | dict.fromkeys(requests, "PENDING_VALIDATION")
    )
    entries = [
        Entry(
            number,
            name,
            metrics[name],
            status=statuses.get(name, "COMMITTED"),
            validation=requests.get(name),
        )
        for number, name in enumerate(metrics, 1)
    ]
    rank = {each.checkpoint_dir_name: i for i, each in enumerate(snapshot.checkpoint_results)}
    ranked = sorted(entries, key=lambda entry: rank.get(entry.name, -1))
    return Index(entries, rays_order=tuple(ranked))
