// One task: its attempts, and the chosen one's steps, traceback and log.

import { ApiError } from "../api.js";
import { h } from "../dom.js";
import { clock, count, duration, pairs, words } from "../format.js";
import {
  badge,
  card,
  columns,
  facts,
  heading,
  idLink,
  note,
  notice,
  pre,
  table,
} from "../parts.js";
import { attemptKey, logCard } from "./attempts.js";

export async function taskPage(view) {
  const path = `tasks/${encodeURIComponent(view.id)}`;
  const { attempts, total_attempts: total } = await view.api(path);
  const asked = view.params.attempt;
  const chosen = asked
    ? attempts.find((each) => String(each.attempt_number) === asked)
    : attempts.at(-1);
  if (!chosen) throw new ApiError(404, `Task ${view.id} has no attempt ${asked} to show.`);
  return [
    heading(chosen.name ?? view.id, {
      parent: { label: "Tasks", href: view.link("tasks") },
      aside: badge(chosen.state),
    }),
    chosen.pending_reason && notice(chosen.pending_reason),
    card(`Attempt ${chosen.attempt_number}`, about(view, chosen)),
    chosen.error_message &&
      card("Error", note(words(chosen.error_type)), pre("Traceback", chosen.error_message)),
    columns(
      card(
        "Attempts",
        attemptsTable(view, attempts, chosen),
        total > attempts.length && note(`${count(attempts.length)} of ${count(total)} attempts.`),
      ),
      card("Steps", steps(chosen.events)),
    ),
    chosen.worker_id && (await log(view, path, chosen)),
  ];
}

function about(view, attempt) {
  const link = (page, id) => id && idLink(view.link(page, id), id);
  const worker = view.link("tasks", null, { show: "list", worker: attempt.worker_id });
  return facts([
    ["Task id", h("code", {}, attempt.task_id)],
    ["Type", words(attempt.type)],
    ["Duration", attempt.duration_ms !== null && duration(attempt.duration_ms)],
    ["Actor", link("actors", attempt.actor_id)],
    ["Submitted by", link("tasks", attempt.parent_task_id)],
    ["Worker", attempt.worker_id && h("a", { href: worker }, `pid ${attempt.worker_pid}`)],
    ["Node", attempt.node_id && h("code", {}, attempt.node_id)],
    ["Resources", pairs(attempt.required_resources)],
    ["Label selector", pairs(attempt.label_selector)],
  ]);
}

function attemptsTable(view, attempts, chosen) {
  const link = (row) =>
    h(
      "a",
      {
        href: view.with({ attempt: row.attempt_number }),
        "aria-current": row === chosen && "true",
      },
      `Attempt ${row.attempt_number}`,
    );
  return table(
    "Attempts",
    [
      { label: "Attempt", cell: link },
      { label: "State", cell: (row) => badge(row.state) },
      { label: "Started", cell: (row) => clock(row.start_time_ms) },
      { label: "Duration", numeric: true, cell: (row) => duration(row.duration_ms) },
    ],
    attempts,
    { key: attemptKey },
  );
}

function steps(events) {
  const rows = events.map((event, index) => ({ ...event, next: events[index + 1] }));
  return table(
    "Steps",
    [
      { label: "State", cell: (row) => badge(row.state) },
      { label: "From", cell: (row) => clock(row.created_ms) },
      {
        label: "For",
        numeric: true,
        cell: (row) => row.next && duration(Math.max(0, row.next.created_ms - row.created_ms)),
      },
    ],
    rows,
  );
}

/** Output is tied to a task only if its worker ran nothing else meanwhile, and never on Ray. */
function log(view, path, attempt) {
  const other = (value, text) => note(h("a", { href: view.with({ log: value }) }, text));
  if (view.params.log === "worker") {
    return logCard(
      view,
      "Log",
      `workers/${attempt.worker_id}/log`,
      {},
      other(null, "Show only this attempt's output"),
    );
  }
  const params = { attempt: attempt.attempt_number };
  return logCard(
    view,
    "Log",
    `${path}/log`,
    params,
    other("worker", "Show all of its worker's output"),
  );
}
