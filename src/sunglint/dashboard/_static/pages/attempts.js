// Task attempts as rows, and the log that goes with one: what the task and actor pages share.

import { h } from "../dom.js";
import { clock, count, duration, gist, moment, words } from "../format.js";
import { badge, card, idLink, note, notice, pre, tabs } from "../parts.js";

const STREAMS = [
  [undefined, "Both streams"],
  ["out", "Standard output"],
  ["err", "Standard error"],
];

export const attemptKey = (row) => `${row.task_id} ${row.attempt_number}`;

export function attemptHref(view, row) {
  return view.link("tasks", row.task_id, { attempt: row.attempt_number });
}

export function taskLink(view, row, text) {
  return h("a", { href: attemptHref(view, row) }, text);
}

export function attemptColumns(view) {
  const submitted = (row) =>
    h("span", { title: moment(row.creation_time_ms) }, clock(row.creation_time_ms));
  return [
    {
      label: "Task",
      orderBy: "task_id",
      cell: (row) => idLink(attemptHref(view, row), row.task_id),
    },
    { label: "Name", cell: (row) => row.name },
    { label: "Attempt", numeric: true, cell: (row) => count(row.attempt_number) },
    { label: "State", cell: (row) => badge(row.state) },
    { label: "Submitted", orderBy: "creation_time_ms", cell: submitted },
    {
      label: "Duration",
      numeric: true,
      orderBy: "duration_ms",
      cell: (row) => duration(row.duration_ms),
    },
    { label: "Worker pid", numeric: true, cell: (row) => row.worker_pid },
    {
      label: "Error or reason",
      wide: true,
      cell: (row) => row.pending_reason ?? gist(row.error_message) ?? words(row.error_type),
    },
  ];
}

export async function logCard(view, title, path, params = {}, ...more) {
  const { stream } = view.params;
  const log = await view.api(path, { ...params, stream });
  const tab = ([value, label]) => ({
    label,
    href: view.with({ stream: value }),
    current: value === stream,
  });
  return card(
    title,
    tabs("Streams", STREAMS.map(tab)),
    log.dropped > 0 &&
      notice("The session's logs passed their limit, so older lines may be missing."),
    log.text ? pre(title, log.text) : note("Nothing was printed here."),
    log.truncated &&
      note("This is the end of a longer log. ", h("code", {}, "sunglint logs"), " prints it all."),
    more,
  );
}
