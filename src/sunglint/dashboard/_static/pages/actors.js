// A session's actors: counted by class, or listed.

import { h } from "../dom.js";
import { count, gist } from "../format.js";
import { listing } from "../listing.js";
import { badge, card, empty, heading, idLink, tabs } from "../parts.js";
import { actorPage, deathCause } from "./actor.js";
import { countsTable, fetchSummary, stateTiles, statesOf } from "./counts.js";

const USUAL_STATES = ["PENDING_CREATION", "ALIVE", "RESTARTING", "DEAD"];

export default async function render(view) {
  if (view.id) return actorPage(view);
  const isList = view.params.show === "list";
  const summary = await fetchSummary(view, !isList);
  if (summary.total === 0) {
    const hint = [
      "Each instance of a ",
      h("code", {}, "@remote"),
      " class is shown here, with its calls, restarts and log.",
    ];
    return [heading("Actors"), empty("No actors in this session", hint)];
  }
  const states = statesOf(summary.state_counts, USUAL_STATES);
  return [
    heading("Actors"),
    stateTiles(view, "Actors", summary.state_counts, states),
    tabs("Views of actors", [
      { label: "By class", href: view.link("actors"), current: !isList },
      { label: "Each actor", href: view.link("actors", null, { show: "list" }), current: isList },
    ]),
    isList
      ? await eachActor(view, states)
      : card(
          "By class",
          countsTable(view, summary, { label: "Class", name: (row) => row.class_name, states }),
        ),
  ];
}

async function eachActor(view, states) {
  const { content } = await listing(view, {
    path: "actors",
    label: "Actors",
    order: "-actor_id",
    key: (row) => row.actor_id,
    fields: [
      { name: "contains", label: "Class contains", filter: "class_name*=" },
      { name: "name", label: "Class is", filter: "class_name=", onlyIfUsed: true },
      { name: "called", label: "Name contains", filter: "name*=" },
      { name: "state", label: "State", filter: "state=", options: states },
    ],
    columns: [
      {
        label: "Actor",
        orderBy: "actor_id",
        cell: (row) => idLink(view.link("actors", row.actor_id), row.actor_id),
      },
      { label: "Class", orderBy: "class_name", cell: (row) => row.class_name },
      { label: "Name", orderBy: "name", cell: (row) => row.name || null },
      { label: "State", orderBy: "state", cell: (row) => badge(row.state) },
      {
        label: "Restarts",
        numeric: true,
        orderBy: "num_restarts",
        cell: (row) => count(row.num_restarts),
      },
      { label: "Pid", numeric: true, cell: (row) => row.pid },
      {
        label: "End or reason",
        wide: true,
        cell: (row) => row.pending_reason ?? gist(deathCause(row)),
      },
    ],
  });
  return card("Each actor", content);
}
