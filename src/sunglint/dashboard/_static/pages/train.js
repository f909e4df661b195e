// Training runs: the list, and one run's story.

import { chart, timeline } from "../charts.js";
import { h } from "../dom.js";
import {
  count,
  duration,
  instant,
  moment,
  number,
  pairs,
  percent,
  plural,
  words,
} from "../format.js";
import {
  badge,
  card,
  columns,
  empty,
  heading,
  note,
  pager,
  pre,
  table,
  tabs,
  tiles,
} from "../parts.js";
import { toneOf } from "../states.js";

const PAGE_SIZE = 50;
const LOG_LINES = 500;
const RANKS_AS_TABS = 16;
const CULPRITS = new Map([
  ["training_code", "The training code"],
  ["callback", "A callback"],
  ["system", "The system"],
  ["sunglint", "Sunglint"],
  ["abort", "An abort"],
]);

export default function render(view) {
  return view.id ? oneRun(view) : allRuns(view);
}

async function allRuns(view) {
  const page = await view.api("train", { limit: PAGE_SIZE, offset: view.params.offset });
  if (page.total === 0) {
    return [
      heading("Train"),
      empty("No training runs", "A run appears here as soon as a trainer's fit() is called."),
    ];
  }
  const runs = [
    { label: "Run", cell: (run) => h("a", { href: view.link("train", run.run_id) }, run.name) },
    { label: "State", cell: (run) => badge(run.state) },
    { label: "Started", cell: (run) => moment(run.start_time_ms) },
    {
      label: "Duration",
      numeric: true,
      cell: (run) => duration((run.end_time_ms ?? Date.now()) - run.start_time_ms),
    },
    { label: "Restarts", numeric: true, cell: (run) => count(run.restarts) },
    { label: "Goodput", numeric: true, cell: (run) => percent(run.goodput) },
    { label: "Ended by", wide: true, cell: (run) => blame(run.fault) },
  ];
  return [
    heading("Train"),
    card(
      "Runs",
      table("Runs", runs, page.rows, { key: (run) => run.run_id }),
      pager(view, page, PAGE_SIZE),
    ),
  ];
}

async function oneRun(view) {
  const run = await view.api("train/run", { id: view.id, metric: view.params.metric });
  const end =
    run.end_time_ms ?? (view.isLive ? Math.max(Date.now(), run.last_time_ms) : run.last_time_ms);
  const stays = run.states.map((stay, index) => ({
    ...stay,
    end: run.states[index + 1]?.time_ms ?? end,
  }));
  const markers = markersOf(run);
  return [
    heading(run.name, {
      parent: { label: "Train", href: view.link("train") },
      aside: badge(run.state),
      about: run.reason,
    }),
    tiles([
      {
        label: "Duration",
        value: duration(end - run.start_time_ms),
        hint: `From ${moment(run.start_time_ms)}`,
      },
      { label: "Goodput", value: percent(run.goodput), hint: timeSpent(run) },
      { label: "Restarts", value: count(run.restarts) },
      { label: "Reports", value: count(run.totals.reports) },
      { label: "Checkpoints", value: count(run.totals.checkpoints) },
    ]),
    states(stays, markers),
    attempts(run, end),
    metrics(view, run, markers),
    stepTimes(run, markers),
    validations(run),
    await log(view, run),
  ];
}

function blame(fault) {
  if (!fault) return null;
  const ranks = fault.ranks.length ? `, on rank ${fault.ranks.join(", ")}` : "";
  return `${CULPRITS.get(fault.kind) ?? fault.kind} (${fault.detail})${ranks}`;
}

function timeSpent(run) {
  if (run.goodput === null) return "Time in steps that were kept";
  return `${duration(1000 * run.productive_s)} kept, ${duration(1000 * run.lost_s)} lost`;
}

function markersOf(run) {
  const restart = (each) => ({
    x: each.end_time_ms,
    name: "Restart",
    tone: "bad",
    text: blame(each.fault) ?? each.reason,
  });
  return [
    ...run.checkpoints.map((each) => ({
      x: each.time_ms,
      name: "Checkpoint",
      tone: "good",
      text: each.name,
    })),
    ...run.attempts.filter((each) => each.outcome?.startsWith("RE")).map(restart),
    ...run.annotations.map((each) => ({ x: each.time_ms, name: "Note", text: each.message })),
  ];
}

function states(stays, markers) {
  const span = (stay) => ({
    lane: words(stay.state),
    name: words(stay.state),
    start: stay.time_ms,
    end: stay.end,
    tone: toneOf(stay.state),
    text: `Attempt ${stay.attempt}. ${stay.reason ?? ""}`,
  });
  return card(
    "Controller states",
    timeline({ label: "Controller states", laneTitle: "State", spans: stays.map(span), markers }),
  );
}

/** "RESTARTING" is over, for the attempt that it ended. */
function outcome(state) {
  return badge(state.replace(/^(RE.*)ING$/, "$1ED"), toneOf(state));
}

function attempts(run, end) {
  const rows = [
    { label: "Attempt", cell: (each) => count(each.attempt) },
    { label: "Outcome", cell: (each) => outcome(each.outcome ?? run.state) },
    { label: "Started", cell: (each) => instant(each.start_time_ms) },
    {
      label: "Duration",
      numeric: true,
      cell: (each) => duration((each.end_time_ms ?? end) - each.start_time_ms),
    },
    { label: "Workers", numeric: true, cell: (each) => count(each.workers.length) },
    { label: "Reports", numeric: true, cell: (each) => count(each.reports) },
    { label: "Whose fault", cell: (each) => blame(each.fault) },
    { label: "Reason", wide: true, cell: (each) => each.reason },
  ];
  const failure = (each) => {
    const label = `The failure of attempt ${each.attempt}`;
    return h(
      "details",
      { "data-key": label },
      h("summary", {}, label),
      pre(label, each.errors.join("\n\n")),
    );
  };
  return card(
    "Attempts",
    table("Attempts", rows, run.attempts, { key: (each) => each.attempt }),
    run.attempts.filter((each) => each.errors.length).map(failure),
  );
}

/** No line joins one attempt to the next, since nothing ran between them. */
function line(name, curve, scale = 1) {
  const points = curve.time_ms.flatMap((at, index) => {
    const point = [at, scale * curve.value[index]];
    return index > 0 && curve.attempt[index] !== curve.attempt[index - 1]
      ? [[at, null], point]
      : [point];
  });
  return { name, x: points.map(([at]) => at), y: points.map(([, value]) => value) };
}

function metrics(view, run, markers) {
  const curve = (metric) => {
    const gaps = metric.not_finite_ms.map((x) => ({
      x,
      name: "Not finite",
      tone: "warn",
      text: "NaN, infinite or None",
    }));
    const axes = { x: { time: true }, y: { title: "Rank 0's value", zero: false } };
    const series = [line(metric.name, metric.curve)];
    return card(
      metric.name,
      chart({ label: `Metric ${metric.name}`, ...axes, series, markers: [...markers, ...gaps] }),
    );
  };
  const rows = [
    {
      label: "Metric",
      wide: true,
      cell: (each) => h("a", { href: view.with({ metric: each.name }) }, each.name),
    },
    { label: "Last", numeric: true, cell: (each) => number(each.last ?? "Not finite") },
    { label: "Lowest", numeric: true, cell: (each) => number(each.min) },
    { label: "Highest", numeric: true, cell: (each) => number(each.max) },
    { label: "Values", numeric: true, cell: (each) => count(each.count) },
  ];
  return [
    columns(run.metrics.filter((metric) => metric.curve).map(curve)),
    card(
      "Reported metrics",
      table("Metrics", rows, run.metrics, {
        empty: "No number has been passed to train.report().",
      }),
      run.never_finite.length > 0 &&
        note(`Only ever NaN, infinite or None: ${run.never_finite.join(", ")}.`),
      view.params.metric &&
        note(h("a", { href: view.with({ metric: null }) }, "Chart the other metrics too")),
    ),
  ];
}

function stepTimes(run, markers) {
  if (run.ranks.length === 0) return null;
  const x = run.ranks.map((each) => String(each.rank));
  const bars = (name, key) => ({
    name,
    kind: "bar",
    x,
    y: run.ranks.map((each) => 1000 * each[key]),
  });
  const charted = run.ranks.filter((each) => each.curve);
  const y = { title: "Step time (ms)" };
  const byRank = [bars("Mean", "mean_s"), bars("Longest", "longest_s")];
  const overTime = charted.map((each) => line(`Rank ${each.rank}`, each.curve, 1000));
  const restarts = markers.filter((marker) => marker.name === "Restart");
  return columns(
    card(
      "Step time by rank",
      chart({
        label: "Step time by rank",
        x: { title: "Rank", category: true },
        y,
        series: byRank,
      }),
    ),
    charted[0].curve.time_ms.length > run.attempts.length &&
      card(
        "Mean step time",
        chart({
          label: "Mean step time",
          x: { time: true },
          y,
          series: overTime,
          markers: restarts,
        }),
        charted.length < run.ranks.length &&
          note(`The slowest ${charted.length} of ${plural(run.ranks.length, "rank")}.`),
      ),
  );
}

function validations(run) {
  if (run.validations.length === 0) return null;
  const rows = [
    { label: "Checkpoint", cell: (each) => each.checkpoint },
    {
      label: "Status",
      cell: (each) => badge(each.status, each.status === "VALIDATED" ? "good" : undefined),
    },
    { label: "Time", cell: (each) => instant(each.time_ms) },
    {
      label: "Duration",
      numeric: true,
      cell: (each) => duration(each.seconds ? 1000 * each.seconds : null),
    },
    { label: "Result", wide: true, cell: (each) => each.reason ?? pairs(each.metrics) },
  ];
  return card("Validations", table("Validations", rows, run.validations));
}

async function log(view, run) {
  const started = run.attempts.filter((each) => each.workers.length);
  if (started.length === 0) return card("Logs", note("No worker has started."));
  const attempt =
    started.find((each) => String(each.attempt) === view.params.attempt) ?? started.at(-1);
  if (!attempt.workers[0].actor_id)
    return card("Logs", note("It trained in the process that called fit(), and printed there."));
  const rank = Object.hasOwn(attempt.workers, view.params.rank) ? Number(view.params.rank) || 0 : 0;
  const { actor_id: actor, pid } = attempt.workers[rank];
  // The history may hear of a worker from the controller before it does from the engine.
  const asking = view.api(`actors/${actor}/log`, { tail: LOG_LINES });
  const { text, problem } = await asking.catch((error) => ({ problem: error.message }));
  const attemptTab = (each) => ({
    label: `Attempt ${each.attempt}`,
    href: view.with({ attempt: each.attempt }),
    current: each === attempt,
  });
  const rankTab = (_, each) => ({
    label: attempt.workers.length > RANKS_AS_TABS ? String(each) : `Rank ${each}`,
    href: view.with({ rank: each }),
    current: each === rank,
  });
  return card(
    "Logs",
    tabs("Attempt", started.map(attemptTab)),
    tabs("Rank", attempt.workers.map(rankTab)),
    text ? pre(`The log of rank ${rank}`, text) : note(problem ?? "This rank has printed nothing."),
    note(
      `At most the last ${LOG_LINES} lines of `,
      h("a", { href: view.link("actors", actor) }, `process ${pid}`),
      run.path ? `. Whole logs are in ${run.path}` : ".",
    ),
  );
}
