// The tone of each state, which gives it a colour and a shape, and the name that it is shown by.

import { words } from "./format.js";

const TONES = [
  ["bad", /FAIL|ERROR|KILLED|UNHEALTHY|UNREADABLE|CRASH/],
  ["warn", /RESTART|RESIZ|RESCHEDUL|DRAIN|INCOMPLETE|ABORT|PREEMPT/],
  ["wait", /PENDING|UNREADY|SUBMITTED|SCHEDULING|INITIALIZING|STARTING|DEPLOYING|UPDATING|QUEUED/],
  ["busy", /RUNNING|SCALING/],
  ["good", /FINISHED|SUCCEEDED|ALIVE|HEALTHY|CREATED/],
];

const NAMES = new Map([
  ["PENDING_ARGS_AVAIL", "Awaiting arguments"],
  ["DEPENDENCIES_UNREADY", "Awaiting arguments"],
  ["PENDING_NODE_ASSIGNMENT", "Pending"],
  ["PENDING_CREATION", "Pending"],
  ["SUBMITTED_TO_WORKER", "Starting"],
  ["RUNNING_IN_RAY_GET", "Blocked in get"],
  ["RUNNING_IN_RAY_WAIT", "Blocked in wait"],
]);

export function toneOf(state) {
  return TONES.find(([, pattern]) => pattern.test(String(state).toUpperCase()))?.[0] ?? "idle";
}

export function nameOf(state) {
  return NAMES.get(state) ?? words(state);
}
