// A session at a glance: its nodes and their use, what waits and why, and what failed last.

import { h } from "../dom.js";
import { amount, count, duration, gist, moment, pairs, plural, words } from "../format.js";
import { badge, card, facts, heading, idText, meter, table, tiles } from "../parts.js";
import { attemptKey, taskLink } from "./attempts.js";
import { totalOf } from "./counts.js";

export default async function render(view) {
  const overview = await view.api("overview");
  const { about } = view;
  const lasted = (about.end_time_ms ?? about.updated_ms) - about.start_time_ms;
  return [
    heading("Overview"),
    headline(view, overview),
    view.isLive && card("Pending", pending(view, overview.pending)),
    card("Recent failures", failures(view, overview.failures)),
    overview.subclusters.map((each) => subcluster(view, each, overview.subclusters.length === 1)),
    card(
      "Session",
      facts([
        ["Engine", about.engine],
        ["Host", about.hostname],
        ["Started", moment(about.start_time_ms)],
        view.isLive ? ["Last change", moment(about.updated_ms)] : ["Lasted", duration(lasted)],
        ["Program", about.entrypoint && h("code", {}, about.entrypoint)],
      ]),
    ),
  ];
}

function headline(view, { subclusters, total, used, task_states: tasks, actor_states: actors }) {
  const nodes = subclusters.flatMap((each) => each.nodes);
  const alive = nodes.filter((node) => node.state !== "DEAD");
  const resource = (name) =>
    view.isLive
      ? {
          label: `${name}s in use`,
          value: amount(name, used[name] ?? 0),
          hint: `of ${amount(name, total[name] ?? 0)}`,
        }
      : { label: `${name}s`, value: amount(name, total[name] ?? 0) };
  return tiles([
    {
      label: "Nodes",
      value: count(nodes.length),
      hint: view.isLive && `${count(alive.length)} alive`,
    },
    resource("CPU"),
    total.GPU > 0 && resource("GPU"),
    {
      label: "Task attempts",
      value: count(totalOf(tasks)),
      hint: `${count(tasks.FINISHED ?? 0)} finished`,
      href: view.link("tasks"),
    },
    {
      label: "Failed attempts",
      value: count(tasks.FAILED ?? 0),
      href: view.link("tasks", null, { show: "list", state: "FAILED" }),
    },
    {
      label: "Actors",
      value: count(totalOf(actors)),
      hint: view.isLive && `${count(actors.ALIVE ?? 0)} alive`,
      href: view.link("actors"),
    },
  ]);
}

function pending(view, rows) {
  const name = (row) =>
    row.kind === "placement group"
      ? row.name || "(unnamed)"
      : h(
          "a",
          {
            href: view.link("tasks", null, {
              show: "list",
              name: row.name,
              state: "PENDING_NODE_ASSIGNMENT",
            }),
          },
          row.name,
        );
  return table(
    "Pending",
    [
      { label: "What", cell: (row) => name(row) },
      { label: "How many", cell: (row) => plural(row.count, row.kind) },
      { label: "Why", wide: true, cell: (row) => row.reason ?? "It waits for its turn." },
    ],
    rows,
    { empty: "Nothing is waiting for a place to run." },
  );
}

function failures(view, rows) {
  return table(
    "Recent failures",
    [
      { label: "Task", cell: (row) => taskLink(view, row, row.name) },
      { label: "When", cell: (row) => moment(row.end_time_ms) },
      {
        label: "Error",
        wide: true,
        cell: (row) => gist(row.error_message) ?? words(row.error_type),
      },
    ],
    rows,
    { empty: "No task has failed.", key: attemptKey },
  );
}

function subcluster(view, { name, total, used, nodes }, isAlone) {
  const share = (resource, have, using) =>
    view.isLive
      ? `${amount(resource, using[resource] ?? 0)} of ${amount(resource, have[resource])}`
      : amount(resource, have[resource]);
  const resources = Object.keys(total).filter((resource) => total[resource] > 0);
  const usage = (resource) =>
    h(
      "div",
      {},
      h("p", {}, resource, h("span", { class: "muted" }, share(resource, total, used))),
      view.isLive && meter(used[resource], total[resource], `${resource} in use`),
    );
  const held = (resource) =>
    total[resource] > 0 && {
      label: `${resource}s`,
      numeric: true,
      cell: (node) =>
        node.resources_total[resource]
          ? share(resource, node.resources_total, node.resources_used ?? {})
          : null,
    };
  const ownLabels = (node) =>
    Object.entries(node.labels ?? {}).filter(([key]) => key !== "ray.io/node-id");
  const title = name ? `Subcluster ${name}` : isAlone ? "Nodes" : "In no subcluster";
  return card(
    title,
    view.isLive && resources.length > 0 && h("div", { class: "usage" }, resources.map(usage)),
    table(
      title,
      [
        {
          label: "Node",
          cell: (node) => [idText(node.node_id), node.is_head_node && " (head)"],
        },
        { label: "State", cell: (node) => badge(node.state) },
        { label: "Address", cell: (node) => node.node_ip },
        held("CPU"),
        held("GPU"),
        { label: "Labels", wide: true, cell: (node) => pairs(Object.fromEntries(ownLabels(node))) },
        nodes.some((node) => node.state_message) && {
          label: "Reason",
          wide: true,
          cell: (node) => node.state_message,
        },
      ],
      nodes,
      { key: (node) => node.node_id },
    ),
  );
}
