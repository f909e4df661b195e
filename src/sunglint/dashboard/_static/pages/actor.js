// One actor: how it started and ended, its calls, and its log.

import { h } from "../dom.js";
import { count, moment, pairs } from "../format.js";
import { listing } from "../listing.js";
import { badge, card, facts, heading, notice, pre, table } from "../parts.js";
import { attemptColumns, attemptKey, logCard } from "./attempts.js";

export function deathCause(actor) {
  return actor.death_cause?.actor_died_error_context.error_message;
}

export async function actorPage(view) {
  const path = `actors/${encodeURIComponent(view.id)}`;
  const { actor, attempts } = await view.api(path);
  const [calls, log] = await Promise.all([
    listing(view, {
      path: "tasks",
      label: "Calls",
      filters: [`actor_id=${actor.actor_id}`, "type=ACTOR_TASK"],
      order: "-task_id",
      key: attemptKey,
      columns: attemptColumns(view),
      empty: "The history holds no call of its methods.",
    }),
    logCard(view, "Log", `${path}/log`),
  ]);
  return [
    heading(actor.class_name, {
      parent: { label: "Actors", href: view.link("actors") },
      aside: badge(actor.state),
    }),
    actor.pending_reason && notice(actor.pending_reason),
    card(
      "Actor",
      facts([
        ["Actor id", h("code", {}, actor.actor_id)],
        ["Name", actor.name],
        ["Namespace", actor.name && actor.ray_namespace],
        ["Lifetime", actor.is_detached && "Detached"],
        ["Restarts", count(actor.num_restarts)],
        ["Pid", actor.pid],
        ["Node", actor.node_id && h("code", {}, actor.node_id)],
        ["Resources", pairs(actor.required_resources)],
        ["Label selector", pairs(actor.label_selector)],
        ["Ended", actor.end_time_ms && moment(actor.end_time_ms)],
      ]),
    ),
    deathCause(actor) && card("How it ended", pre("Cause of death", deathCause(actor))),
    attempts.length > 0 &&
      card("Starts", table("Starts", attemptColumns(view), attempts, { key: attemptKey })),
    log,
    card("Calls", calls.content),
  ];
}
