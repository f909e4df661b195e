// A session's tasks: counted by function, listed, or on a timeline by worker.

import { h } from "../dom.js";
import { duration } from "../format.js";
import { listing } from "../listing.js";
import { card, empty, heading, note, tabs } from "../parts.js";
import { attemptColumns, attemptKey } from "./attempts.js";
import { countsTable, fetchSummary, stateTiles, statesOf } from "./counts.js";
import { taskPage } from "./task.js";
import { workerTimeline } from "./worker-timeline.js";

const USUAL_STATES = ["PENDING_NODE_ASSIGNMENT", "RUNNING", "FINISHED", "FAILED"];

export default async function render(view) {
  if (view.id) return taskPage(view);
  const show = ["list", "timeline"].includes(view.params.show) ? view.params.show : null;
  const summary = await fetchSummary(view, show === null);
  if (summary.total === 0) {
    const hint = [
      "Each call of ",
      h("code", {}, ".remote()"),
      " is counted here, with its attempts, error and log.",
    ];
    return [heading("Tasks"), empty("No tasks in this session", hint)];
  }
  const states = statesOf(summary.state_counts, USUAL_STATES);
  const tab = (value, label) => ({
    label,
    href: view.link("tasks", null, { show: value }),
    current: value === show,
  });
  return [
    heading("Tasks"),
    stateTiles(view, "Attempts", summary.state_counts, states),
    tabs("Views of tasks", [
      tab(null, "By function"),
      tab("list", "Attempts"),
      tab("timeline", "Timeline"),
    ]),
    show === null && byFunction(view, summary, states),
    show === "list" && (await attempts(view, states)),
    show === "timeline" && (await workerTimeline(view)),
  ];
}

function byFunction(view, summary, states) {
  const percentile = (label) => ({
    label,
    numeric: true,
    cell: (row) => duration(row.duration_ms?.[label]),
  });
  const extra = ["p50", "p90", "p99", "max"].map(percentile);
  return card(
    "By function",
    note("Counts of attempts are exact. Durations are of those that finished, within 1%."),
    countsTable(view, summary, { label: "Function", name: (row) => row.name, states, extra }),
  );
}

async function attempts(view, states) {
  const { content } = await listing(view, {
    path: "tasks",
    label: "Attempts",
    order: "-task_id",
    key: attemptKey,
    columns: attemptColumns(view),
    fields: [
      { name: "contains", label: "Name contains", filter: "name*=" },
      { name: "name", label: "Name is", filter: "name=", onlyIfUsed: true },
      { name: "state", label: "State", filter: "state=", options: states },
      { name: "slower", label: "Slower than (ms)", filter: "duration_ms>", type: "number" },
      { name: "worker", label: "Worker id", filter: "worker_id=", onlyIfUsed: true },
    ],
  });
  return card("Attempts", content);
}
