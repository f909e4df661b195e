// Every session that has a history, the latest first.

import { h } from "../dom.js";
import { bytes, count, duration, moment } from "../format.js";
import { sessionBadge } from "../frame.js";
import { listing } from "../listing.js";
import { card, empty, heading, pre } from "../parts.js";
import { href } from "../routes.js";

const FIRST_PROGRAM = `import sunglint as ray

ray.get(ray.remote(lambda: 1 + 1).remote())`;

export default async function render(view) {
  const link = (row, page, params) => href({ session: row.name, page, params });
  const failed = (row) =>
    h("a", { href: link(row, "tasks", { show: "list", state: "FAILED" }) }, count(row.failed));
  const { rows, content } = await listing(view, {
    path: "sessions",
    label: "Sessions",
    key: (row) => row.name,
    columns: [
      { label: "Session", cell: (row) => h("a", { href: link(row) }, row.name) },
      { label: "State", cell: sessionBadge },
      {
        label: "Program",
        wide: true,
        cell: (row) => row.entrypoint && h("code", {}, row.entrypoint),
      },
      { label: "Engine", cell: (row) => row.engine },
      { label: "Started", cell: (row) => moment(row.start_time_ms) },
      {
        label: "Lasted",
        numeric: true,
        cell: (row) => row.end_time_ms && duration(row.end_time_ms - row.start_time_ms),
      },
      { label: "Attempts", numeric: true, cell: (row) => count(row.attempts) },
      {
        label: "Failed",
        numeric: true,
        cell: (row) => (row.failed ? failed(row) : count(row.failed)),
      },
      { label: "Size", numeric: true, cell: (row) => bytes(row.size_bytes) },
    ],
  });
  return [
    heading("Sessions", {
      about: "Each keeps its history, so a past one can be read like a live one.",
    }),
    rows.length || view.params.offset ? card("Latest first", content) : none(),
  ];
}

function none() {
  return empty(
    "No sessions yet",
    h("p", {}, "Run a program, and its session appears here by itself."),
    pre("A first program", FIRST_PROGRAM),
    h(
      "p",
      {},
      "If yours ran with ",
      h("code", {}, "SUNGLINT_HOME"),
      " set, start the dashboard with the same.",
    ),
  );
}
