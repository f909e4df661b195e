// What each worker ran, and when. The range is in the address, and a zoom fetches its detail.

import { timeline } from "../charts.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { card, note } from "../parts.js";
import { nameOf } from "../states.js";
import { attemptHref } from "./attempts.js";

const NAMED_FUNCTIONS = 7;

export async function workerTimeline(view) {
  const { since_ms, until_ms } = view.params;
  const found = await view.api("timeline", { since_ms, until_ms });
  const range = since_ms && until_ms ? [Number(since_ms), Number(until_ms)] : null;
  const zoomLink = (to) =>
    view.with({ since_ms: to && Math.floor(to[0]), until_ms: to && Math.ceil(to[1]) });
  const shown =
    found.total > found.bars.length
      ? `Failures and the longest: ${count(found.bars.length)} of ${plural(found.total, "attempt")}. Zoom in for the rest.`
      : `${plural(found.total, "attempt")}. Drag to zoom, and click a bar to open it.`;
  return card(
    "Timeline by worker",
    h(
      "nav",
      { class: "pager", "aria-label": "Range of time" },
      h("span", { class: "muted" }, shown),
      (range || found.total > 0) &&
        moves(range ?? [found.start_ms, found.end_ms]).map(([label, to]) =>
          h("a", { class: "button", href: zoomLink(to) }, label),
        ),
    ),
    found.total > 0
      ? timeline({
          label: "Task attempts by worker",
          laneTitle: "Worker",
          spans: spans(view, found),
          range,
          zoomLink,
        })
      : note(range ? "No task ran in this stretch of time." : "No task has started."),
  );
}

function moves([start, end]) {
  const width = end - start;
  const moved = (from, to) => [start + from * width, start + to * width];
  return [
    ["Earlier", moved(-0.5, 0.5)],
    ["Later", moved(0.5, 1.5)],
    ["Zoom in", moved(0.25, 0.75)],
    ["Zoom out", moved(-0.5, 1.5)],
    ["Whole session", null],
  ];
}

/** The functions that took longest have a colour each. */
function spans(view, { workers, bars }) {
  const byPid = Map.groupBy(workers, (worker) => worker.pid);
  const label = ({ pid, worker_id: id }) =>
    byPid.get(pid).length > 1 ? `pid ${pid} (${id.slice(-6)})` : `pid ${pid}`;
  const lanes = new Map(
    workers.map((worker, index) => [worker.worker_id, { index, label: label(worker) }]),
  );
  const time = (group) => group.reduce((sum, bar) => sum + bar.end_ms - bar.start_ms, 0);
  const sound = bars.filter((bar) => bar.state !== "FAILED");
  const longest = [...Map.groupBy(sound, (bar) => bar.name)].sort(
    ([, a], [, b]) => time(b) - time(a),
  );
  const named = new Set(longest.slice(0, NAMED_FUNCTIONS).map(([name]) => name));
  const legend = (bar) => {
    if (bar.state === "FAILED") return { name: "Failed", tone: "bad" };
    return named.has(bar.name) ? { name: bar.name } : { name: "Other functions", tone: "idle" };
  };
  const order = (bar) => lanes.get(bar.worker_id)?.index ?? workers.length;
  return bars
    .toSorted((a, b) => order(a) - order(b))
    .map((bar) => ({
      ...legend(bar),
      lane: lanes.get(bar.worker_id)?.label ?? "Unknown",
      start: bar.start_ms,
      end: bar.end_ms,
      text: `${nameOf(bar.state)}: ${bar.name}`,
      href: attemptHref(view, bar),
    }));
}
