// Serve's deployments: the list, and one deployment's traffic and scaling.

import { chart } from "../charts.js";
import { h } from "../dom.js";
import { count, duration, instant, moment, number, percent } from "../format.js";
import {
  badge,
  card,
  columns,
  empty,
  heading,
  idText,
  note,
  table,
  tabs,
  tiles,
} from "../parts.js";

const WINDOWS = [
  ["5 minutes", 300],
  ["1 hour", 3600],
  ["6 hours", 21_600],
  ["1 day", 86_400],
];
const USUAL_WINDOW_S = 3600;
const TIME = { time: true };

export default function render(view) {
  return view.id ? oneDeployment(view) : allDeployments(view);
}

const allOf = (deployment) => deployment.requests + deployment.turned_away;
const failuresOf = (deployment) => deployment.errors + deployment.turned_away;
const change = (decision) =>
  decision.from === decision.to ? `Holds at ${decision.to}` : `${decision.from} → ${decision.to}`;

async function allDeployments(view) {
  const { rows } = await view.api("serve");
  if (rows.length === 0) {
    return [
      heading("Serve"),
      empty(
        "No deployments",
        "An application's deployments appear here when serve.run() is called.",
      ),
    ];
  }
  const link = (each) =>
    h(
      "a",
      { href: view.link("serve", each.deployment, { app: each.application }) },
      each.deployment,
    );
  const shown = [
    { label: "Application", cell: (each) => each.application },
    { label: "Deployment", cell: link },
    { label: "Status", cell: (each) => badge(each.status) },
    { label: "Replicas", numeric: true, cell: (each) => `${each.replicas} of ${each.target}` },
    { label: "Requests", numeric: true, cell: (each) => count(allOf(each)) },
    { label: "Failed", numeric: true, cell: (each) => count(failuresOf(each)) },
    { label: "Message", wide: true, cell: (each) => each.message || null },
  ];
  const key = (each) => JSON.stringify([each.application, each.deployment]);
  return [heading("Serve"), card("Deployments", table("Deployments", shown, rows, { key }))];
}

async function oneDeployment(view) {
  const chosen = view.params.window_s ?? String(USUAL_WINDOW_S);
  const asked = { app: view.params.app ?? "default", name: view.id, window_s: chosen };
  const deployment = await view.api("serve/deployment", asked);
  const { traffic, decisions } = deployment;
  const [all, failures] = [allOf(deployment), failuresOf(deployment)];
  const tab = ([label, length]) => ({
    label,
    href: view.with({ window_s: length }),
    current: String(length) === chosen,
  });
  return [
    heading(deployment.deployment, {
      parent: { label: "Serve", href: view.link("serve") },
      aside: badge(deployment.status),
      about: `In the application ${deployment.application}. ${deployment.message}`,
    }),
    tiles([
      {
        label: "Replicas",
        value: count(deployment.replicas),
        hint: `The target ${deployment.status === "ENDED" ? "was" : "is"} ${deployment.target}`,
      },
      { label: "Requests", value: count(all), hint: "In the whole session" },
      {
        label: "Failed",
        value: count(failures),
        hint: all ? `${percent(failures / all)} of them` : null,
      },
      {
        label: "Median latency",
        value: duration(traffic.latency_ms.p50),
        hint: "In the time charted",
      },
      {
        label: "99th percentile",
        value: duration(traffic.latency_ms.p99),
        hint: "In the time charted",
      },
    ]),
    tabs("Time charted", WINDOWS.map(tab)),
    card(
      "Load and replicas",
      load(deployment),
      note(
        `Up to ${moment(traffic.end_time_ms)}, in means over ${duration(1000 * traffic.step_s)}.`,
      ),
    ),
    columns(
      card(
        "Requests and errors",
        rates(traffic),
        note("Unanswered: refused by a full queue, or its replica was missing or died."),
      ),
      card(
        "Latency",
        latency(traffic),
        note("From a request's start on a replica to its end, without its time in the queue."),
      ),
    ),
    card("Scaling decisions", reasons(decisions)),
    card("Replicas", replicas(deployment)),
  ];
}

/** A value holds for its whole stretch, so the last one needs a point at its end. */
function stairs(traffic, name, column, more = {}) {
  const [x, y] = [traffic.time_ms, traffic[column]];
  return { name, kind: "step", x: [...x, traffic.end_time_ms], y: [...y, y.at(-1)], ...more };
}

function load(deployment) {
  const { traffic } = deployment;
  const size = (name, curve, more) => ({
    name,
    kind: "step",
    axis: "y2",
    x: curve.time_ms,
    y: curve.value,
    ...more,
  });
  const marker = (each) => ({
    x: each.time_ms,
    name: each.to > each.from ? "Scaled up" : each.to < each.from ? "Scaled down" : "Held",
    tone: each.to === each.from ? "bad" : "idle",
    text: `${change(each)}: ${each.reason}`,
  });
  return chart({
    label: "Load and replicas",
    height: 380,
    x: TIME,
    y: { title: "Requests" },
    y2: { title: "Replicas", whole: true },
    series: [
      stairs(traffic, "Running", "running", { tone: "busy" }),
      stairs(traffic, "Queued", "queued", { tone: "warn" }),
      stairs(traffic, "Most queued", "most_queued", { tone: "warn", dashed: true }),
      size("Replicas", deployment.serving_replicas, { tone: "good" }),
      size("Target replicas", deployment.target_replicas, { tone: "good", dashed: true }),
    ],
    markers: deployment.decisions
      .filter((each) => each.time_ms >= deployment.start_time_ms)
      .map(marker),
  });
}

function rates(traffic) {
  const hasPeaks = traffic.peak_requests_per_s.some(
    (peak, index) => peak > traffic.requests_per_s[index] + 0.001,
  );
  const series = [
    stairs(traffic, "Requests", "requests_per_s", { tone: "busy" }),
    hasPeaks && stairs(traffic, "Peak", "peak_requests_per_s", { tone: "busy", dashed: true }),
    stairs(traffic, "Errors", "errors_per_s", { tone: "bad" }),
    stairs(traffic, "Unanswered", "turned_away_per_s", { tone: "warn", dashed: true }),
  ];
  return chart({
    label: "Requests and errors",
    x: TIME,
    y: { title: "Requests a second" },
    series: series.filter(Boolean),
  });
}

function latency(traffic) {
  const x = traffic.time_ms.map(
    (start, at, all) => (start + (all[at + 1] ?? traffic.end_time_ms)) / 2,
  );
  // A line would not show a value that has no neighbour.
  const isLone = (value, at, all) => value !== null && !all[at - 1] && !all[at + 1];
  const kind = traffic.p50_ms.some(isLone) ? "points" : "line";
  const series = ["p50", "p90", "p99"].map((name) => ({ name, kind, x, y: traffic[`${name}_ms`] }));
  return chart({ label: "Latency", x: TIME, y: { title: "Milliseconds" }, series });
}

function reasons(decisions) {
  const inputs = (each) =>
    Object.entries(each.inputs)
      .filter(([, value]) => value !== null)
      .map(([name, value]) => `${name}=${number(value)}`)
      .join(", ");
  const why = (each) => h("details", {}, h("summary", {}, each.reason), note(inputs(each)));
  const shown = [
    { label: "Time", cell: (each) => instant(each.time_ms) },
    { label: "Replicas", cell: change },
    { label: "Reason", wide: true, cell: why },
  ];
  const none = "The autoscaler has not resized this deployment.";
  return table("Scaling decisions", shown, decisions.toReversed(), {
    empty: none,
    key: (each) => each.time_ms,
  });
}

function replicas(deployment) {
  const stateOf = (each) =>
    deployment.status === "ENDED" && each.state !== "STOPPED" ? "ENDED" : each.state;
  const shown = [
    { label: "Replica", cell: (each) => each.replica },
    { label: "State", cell: (each) => badge(stateOf(each)) },
    { label: "Started", cell: (each) => moment(each.start_time_ms) },
    { label: "Node", cell: (each) => idText(each.node_id) },
    { label: "Message", wide: true, cell: (each) => each.message },
  ];
  return table("Replicas", shown, deployment.replica_states.toReversed(), {
    key: (each) => each.replica,
  });
}
