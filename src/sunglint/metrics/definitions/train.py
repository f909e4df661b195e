"""Every metric of Train, declared once."""

from __future__ import annotations

from sunglint.metrics.definition import Definition

RUN_NAME = "ray_train_run_name"
RUN_ID = "ray_train_run_id"
STATE = "ray_train_controller_state"
PREVIOUS_STATE = "ray_train_previous_controller_state"
CAUSE = "ray_train_restart_cause"
RANK = "ray_train_worker_world_rank"
ACTOR_ID = "ray_train_worker_actor_id"

LIVE_STATES = (
    *("INITIALIZING", "SCHEDULING", "RESCHEDULING", "RUNNING"),
    *("PREEMPTING", "RESTARTING", "RESIZING", "SHUTTING_DOWN"),
)
"""The values of `STATE` that a run has before it ends."""
PREEMPTION = "preemption"
RESIZE = "resize"
"""The two values of `CAUSE` that are not the kind of a fault."""

_RUN = (RUN_NAME, RUN_ID)
_WORKER = (*_RUN, RANK, ACTOR_ID)

# Ray's six. Its totals are gauges, so that they can be zeroed when the run ends.

CONTROLLER_STATE = Definition(
    "train_controller_state",
    "gauge",
    "count",
    "1 for the state that the run is in, and 0 for the others.",
    (*_RUN, STATE),
)
GROUP_START_TIME = Definition(
    "train_worker_group_start_total_time_s",
    "gauge",
    "seconds",
    "Seconds spent starting workers, over all attempts.",
    _RUN,
)
GROUP_SHUTDOWN_TIME = Definition(
    "train_worker_group_shutdown_total_time_s",
    "gauge",
    "seconds",
    "Seconds spent stopping workers, over all attempts.",
    _RUN,
)
REPORT_TIME = Definition(
    "train_report_total_blocked_time_s",
    "gauge",
    "seconds",
    "Seconds that a worker has spent inside report().",
    _WORKER,
)
CHECKPOINT_SYNC_TIME = Definition(
    "train_checkpoint_sync_total_time_s",
    "gauge",
    "seconds",
    "Seconds that a worker has waited for the other ranks to report.",
    _WORKER,
)
CHECKPOINT_TRANSFER_TIME = Definition(
    "train_checkpoint_transfer_total_time_s",
    "gauge",
    "seconds",
    "Seconds that a worker has spent copying checkpoints to storage.",
    _WORKER,
)

# Ours. These stay after the run, so that one which fits between two scrapes is still seen.

STATE_TIME = Definition(
    "train_controller_state_seconds",
    "counter",
    "seconds",
    "Seconds spent in each state, up to the last report or change of state.",
    (*_RUN, STATE),
)
TRANSITIONS = Definition(
    "train_controller_transitions",
    "counter",
    "count",
    "Changes of state.",
    (*_RUN, PREVIOUS_STATE, STATE),
)
RESTARTS = Definition(
    "train_restarts",
    "counter",
    "count",
    "Attempts after the first, by what ended the one before.",
    (*_RUN, CAUSE),
)
GOODPUT = Definition(
    "train_goodput_ratio",
    "gauge",
    "ratio",
    "The share of the run's time that went into training which was not lost.",
    _RUN,
)
STEP_TIME = Definition(
    "train_step_seconds",
    "counter",
    "seconds",
    "Seconds that a rank has worked between its reports.",
    (*_RUN, RANK),
)
STEPS = Definition(
    "train_steps",
    "counter",
    "count",
    "A rank's reports.",
    (*_RUN, RANK),
)

ALL = tuple(each for each in list(globals().values()) if isinstance(each, Definition))
