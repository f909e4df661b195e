// Datasets' executions: the list, and one pipeline's operators.

import { chart } from "../charts.js";
import { h } from "../dom.js";
import { bytes, count, duration, moment, pairs, percent, plural } from "../format.js";
import {
  badge,
  card,
  columns,
  empty,
  facts,
  heading,
  idText,
  meter,
  note,
  pager,
  pre,
  table,
  tiles,
} from "../parts.js";

const PAGE_SIZE = 50;
const UNITS = [
  ["GiB", 2 ** 30],
  ["MiB", 2 ** 20],
  ["KiB", 2 ** 10],
];
const ABORTED = "Its process ended first. These are the last figures that it recorded.";

export default function render(view) {
  return view.id ? oneDataset(view) : allDatasets(view);
}

const titleOf = (dataset) => dataset.name ?? dataset.dataset_id;
const seconds = (value) => duration(1000 * value);

async function allDatasets(view) {
  const page = await view.api("data", { limit: PAGE_SIZE, offset: view.params.offset });
  if (page.total === 0) {
    return [
      heading("Data"),
      empty(
        "No datasets have run",
        "A dataset appears here each time that it is read, written or materialized.",
      ),
    ];
  }
  const rows = [
    {
      label: "Dataset",
      cell: (each) => h("a", { href: view.link("data", each.dataset_id) }, titleOf(each)),
    },
    { label: "State", cell: (each) => badge(each.state) },
    { label: "Started", cell: (each) => moment(each.start_time_ms) },
    { label: "Duration", numeric: true, cell: (each) => seconds(each.wall_s) },
    { label: "Rows", numeric: true, cell: (each) => count(each.rows) },
    { label: "Operators", wide: true, cell: (each) => each.operator_names.join(", ") },
  ];
  return [
    heading("Data"),
    card(
      "Executions",
      table("Executions", rows, page.rows, { key: (each) => each.dataset_id }),
      pager(view, page, PAGE_SIZE),
    ),
  ];
}

async function oneDataset(view) {
  const dataset = await view.api("data/dataset", { id: view.id });
  const { operators, wall_s: wall } = dataset;
  const busy = operators.reduce((sum, each) => sum + each.busy_s, 0);
  // Two operators may share a name, so it is the longest that is looked for.
  const slowest =
    dataset.slowest && operators.reduce((most, each) => (each.busy_s > most.busy_s ? each : most));
  const bound = pairs(dataset.label_selector);
  return [
    heading(titleOf(dataset), {
      parent: { label: "Data", href: view.link("data") },
      aside: badge(dataset.state),
      about: dataset.state === "ABORTED" ? ABORTED : bound && `Bound to ${bound}`,
    }),
    tiles([
      { label: "Duration", value: seconds(wall), hint: `From ${moment(dataset.start_time_ms)}` },
      { label: "Rows", value: count(dataset.rows) },
      {
        label: "Rows a second",
        value: count(wall && dataset.rows !== null ? dataset.rows / wall : null),
      },
      { label: "Memory budget", value: bytes(dataset.memory_budget) },
      {
        label: "Consumer busy",
        value: percent(wall ? dataset.consumer_s / wall : null),
        hint: "Not waiting for data",
      },
    ]),
    dataset.error && card("Error", pre("The error", dataset.error)),
    card(
      "Pipeline",
      pipeline(operators, (each) => stage(each, each === slowest, busy)),
      slowest &&
        note(
          `The bottleneck is ${slowest.name}, with ${percent(slowest.busy_s / busy)} of the tasks' time.`,
        ),
      dataset.consumer_s > wall / 2 &&
        note("The consumer was busy most of the time, so a faster pipeline would gain little."),
    ),
    overTime(dataset),
    card("Time by step", steps(operators, busy)),
    card("Where each operator ran", places(dataset)),
  ];
}

/** A list for each unbranched stretch. A union, zip or join begins one, below its inputs. */
function pipeline(operators, draw) {
  const branches = [];
  const branchOf = [];
  for (const operator of operators) {
    const from = operator.inputs.map((place) => branchOf[place]);
    const branch = from.length === 1 ? from[0] : { number: branches.length + 1, from, members: [] };
    if (branch.members.length === 0) branches.push(branch);
    branch.members.push(operator);
    branchOf.push(branch);
  }
  const title = ({ number, from }) => {
    const merged = new Intl.ListFormat("en").format(from.map((each) => String(each.number)));
    return `Branch ${number}${merged && `, from branches ${merged}`}`;
  };
  const drawBranch = (branch) =>
    h(
      "div",
      { class: branch.from.length > 0 && "merged" },
      branches.length > 1 && note(title(branch)),
      h("ol", { class: "pipeline" }, branch.members.map(draw)),
    );
  return h("div", { class: "branches" }, branches.map(drawBranch));
}

/** Left alone, a line would break in the middle of an arrow. */
function fusedName(name) {
  const arrow = () => h("span", { class: "arrow" }, "->");
  return name.split("->").map((step, index) => [index > 0 && [arrow(), h("wbr")], step]);
}

function stage(operator, isSlowest, busy) {
  const [done, expected] = operator.tasks_expected
    ? [operator.tasks_done, operator.tasks_expected]
    : [operator.rows_out, operator.rows_expected];
  const rows = operator.writes ? operator.rows_in : operator.rows_out;
  const tasks =
    count(operator.tasks_done) +
    (operator.tasks_expected ? ` of ${count(operator.tasks_expected)}` : "");
  return h(
    "li",
    { class: isSlowest && "bottleneck" },
    h("h3", {}, fusedName(operator.name)),
    isSlowest && badge("BOTTLENECK", "warn"),
    (expected > 0 || operator.finished) &&
      meter(expected ? done : 1, expected || 1, `Progress of ${operator.name}`),
    facts([
      [operator.writes ? "Rows written" : "Rows out", count(rows)],
      ["Size", !operator.writes && bytes(operator.bytes_out)],
      ["Rows a second", operator.wall_s ? count(rows / operator.wall_s) : null],
      ["Tasks done", operator.step_s.length > 0 && tasks],
      ["Tasks in flight", operator.tasks_in_flight || null],
      ["Most actors", operator.peak_actors || null],
      ["Share of time", operator.busy_s ? percent(operator.busy_s / busy) : null],
      ["Most memory held", bytes(operator.peak_held_bytes)],
      ["Held back for", operator.held_back_s ? seconds(operator.held_back_s) : null],
      ["Tried again", operator.retries ? plural(operator.retries, "task") : null],
      ["Dropped", operator.errored_tasks ? plural(operator.errored_tasks, "task") : null],
    ]),
  );
}

function overTime({ operators, samples }) {
  if (samples.length < 3) return null; // Its start and its end alone make no curve.
  const x = samples.map((sample) => sample.time_ms);
  const rate = (index) => (sample, at) => {
    const [before, after] =
      at + 1 < samples.length ? [sample, samples[at + 1]] : [samples[at - 1], sample];
    const elapsed = after.time_ms - before.time_ms;
    return elapsed > 0 ? (1000 * (after.rows_out[index] - before.rows_out[index])) / elapsed : null;
  };
  const rates = operators.flatMap(({ name, writes }, index) =>
    writes ? [] : { name, kind: "step", x, y: samples.map(rate(index)) },
  );
  const most = Math.max(...operators.map((each) => each.peak_held_bytes));
  const [unit, size] = UNITS.find(([, each]) => most >= each) ?? UNITS.at(-1);
  const held = operators.map(({ name }, index) => ({
    name,
    x,
    y: samples.map((sample) => sample.held_bytes[index] / size),
  }));
  return columns(
    card(
      "Throughput",
      chart({
        label: "Throughput",
        x: { time: true },
        y: { title: "Rows a second" },
        series: rates,
      }),
    ),
    card(
      "Memory",
      chart({
        label: "Memory",
        x: { time: true },
        y: { title: `Output waiting (${unit})` },
        series: held,
      }),
    ),
  );
}

function steps(operators, busy) {
  const rows = operators.flatMap((operator) =>
    operator.step_s.map(([name, time], index) => ({ name, time, rows: operator.step_rows[index] })),
  );
  const shown = [
    { label: "Step", wide: true, cell: (step) => step.name },
    { label: "Rows out", numeric: true, cell: (step) => count(step.rows) },
    { label: "Busy for", numeric: true, cell: (step) => seconds(step.time) },
    { label: "Share", numeric: true, cell: (step) => percent(busy ? step.time / busy : null) },
  ];
  return table("Steps", shown, rows, { empty: "It needed no tasks." });
}

function places({ operators, node_labels: labels }) {
  const rows = operators.flatMap(({ name, tasks_by_node: nodes }) =>
    Object.entries(nodes).map(([node, tasks]) => ({ name, node, tasks })),
  );
  const labelsOf = (node) =>
    Object.entries(labels[node] ?? {}).filter(([, value]) => value !== node);
  const shown = [
    { label: "Operator", cell: (row) => row.name },
    { label: "Node", cell: (row) => idText(row.node) },
    { label: "Labels", wide: true, cell: (row) => pairs(Object.fromEntries(labelsOf(row.node))) },
    { label: "Tasks", numeric: true, cell: (row) => count(row.tasks) },
  ];
  return table("Places", shown, rows, { empty: "No task has finished." });
}
