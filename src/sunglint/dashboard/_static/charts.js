// Charts, as pages describe them: each becomes Plotly's traces, and a table of the same data.
// Plotly reads some HTML in any text that it draws, so all text passes through `plain` here.

import { clock, duration, moment, number } from "./format.js";
import { figure } from "./figure.js";

const SHAPE_OF_TONE = { bad: "x", good: "diamond", warn: "triangle-up" };
const SHAPES = ["triangle-down", "square", "circle", "star"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const LANE_HEIGHT = 26;
const MOST_LANES = 40; // Beyond this, lanes get thinner and only some are named.
const TICK_LENGTH = 28;

/**
 * Series against one or two axes. An axis is `{title, time, category, whole, log, zero}`, a series
 * is `{name, kind, x, y, text, tone, dashed, axis}`, and a marker is `{x, name, text, tone}`.
 * The kinds are line, step, area, bar and points. Times are Unix milliseconds.
 */
export function chart({
  label,
  x = {},
  y = {},
  y2,
  series,
  markers = [],
  stacked = false,
  height = 260,
}) {
  const place = (value) => (x.time ? localTime(value) : x.category ? plain(value) : value);
  const say = (value) => (x.time ? clock(value) : number(value));
  return figure({
    label,
    height,
    isEmpty: series.every((each) => each.x.length === 0),
    columns: ["Series", x.title ?? "Time", "Value"],
    rows: () => [
      ...markers.map((marker) => [marker.name, say(marker.x), marker.text]),
      ...series.flatMap((each) =>
        each.x.map((at, index) => [each.name, say(at), number(each.y[index])]),
      ),
    ],
    plot(theme) {
      const marks = marking(markers, place, theme);
      const upright = (options, name) => {
        const own = series.filter((each) => (each.axis ?? "y") === name);
        return axis(
          { zero: true, ...options },
          theme,
          own.flatMap((each) => each.y),
        );
      };
      const draw = (each, index) => trace(each, index, { place, say, stacked, theme });
      return {
        data: [...series.map(draw), ...marks.data],
        layout: {
          ...frame(theme),
          ...marks.layout,
          showlegend: series.length > 1 || markers.length > 0,
          bargap: 0.4,
          barmode: stacked ? "stack" : "group",
          xaxis: {
            ...axis(
              x,
              theme,
              series.flatMap((each) => each.x),
            ),
            showgrid: false,
          },
          yaxis: { ...upright(y, "y"), domain: marks.below },
          ...(y2 && {
            yaxis2: { ...upright(y2, "y2"), overlaying: "y", side: "right", showgrid: false },
          }),
        },
      };
    },
  });
}

/**
 * Bars in lanes. A span is `{lane, start, end, name, text, tone, href}`. With `zoomLink(range)`,
 * a zoom goes to that address, whose page passes the `range` back with the spans inside it.
 */
export function timeline({ label, laneTitle, spans, markers = [], range, zoomLink }) {
  const lanes = new Map(
    [...new Set(spans.map((span) => span.lane))].map((lane, index) => [lane, index]),
  );
  const named = [...lanes].filter(([, index]) => index % Math.ceil(lanes.size / MOST_LANES) === 0);
  const say = (span) =>
    `${clock(span.start)} to ${clock(span.end)}, ${duration(span.end - span.start)}`;
  return figure({
    label,
    height: 100 + LANE_HEIGHT * Math.min(lanes.size, MOST_LANES),
    isEmpty: spans.length === 0,
    range,
    zoomLink,
    columns: [laneTitle ?? "Lane", "What", "Start", "Duration", "Detail"],
    rows: () =>
      spans.map((span) => [
        span.lane,
        span.name,
        clock(span.start),
        duration(span.end - span.start),
        span.text,
      ]),
    plot(theme) {
      const marks = marking(markers, localTime, theme);
      const untoned = [
        ...new Set(spans.filter((span) => !span.tone).map((span) => span.name)),
      ].sort();
      const bars = ([name, group]) => {
        const color = theme.color(group[0].tone, untoned.indexOf(name));
        const hatching = { shape: group[0].tone === "bad" ? "/" : "", size: 6, solidity: 0.25 };
        return {
          type: "bar",
          orientation: "h",
          showlegend: !lanes.has(name),
          name: plain(shorten(name)),
          y: group.map((span) => lanes.get(span.lane)),
          base: group.map((span) => localTime(span.start)),
          x: group.map((span) => span.end - span.start),
          width: 0.64,
          customdata: group.map((span) => span.href ?? ""),
          hovertext: group.map((span) => hover(name, say(span), span.text)),
          hoverinfo: "text",
          // The outline keeps the shortest span visible at any zoom.
          marker: {
            color,
            opacity: 0.9,
            line: { color, width: 1 },
            pattern: { ...hatching, bgcolor: color, fgcolor: theme.surface },
          },
        };
      };
      return {
        data: [...[...Map.groupBy(spans, (span) => span.name)].map(bars), ...marks.data],
        layout: {
          ...frame(theme),
          ...marks.layout,
          showlegend: true,
          barmode: "overlay",
          xaxis: { ...axis({ time: true }, theme), ...(range && { range: range.map(localTime) }) },
          yaxis: {
            ...axis({ title: laneTitle }, theme),
            domain: marks.below,
            tickvals: named.map(([, index]) => index),
            ticktext: named.map(([lane]) => plain(shorten(lane))),
            range: [lanes.size - 0.5, -0.5],
            fixedrange: true,
            showgrid: false,
          },
        },
      };
    },
  });
}

function trace(series, index, { place, say, stacked, theme }) {
  const { name = "", kind = "line", x, y } = series;
  const color = theme.color(series.tone, index);
  const shared = {
    name: plain(shorten(name)),
    x: x.map(place),
    y,
    yaxis: series.axis ?? "y",
    hovertext: x.map((at, point) =>
      hover(`${name}: ${number(y[point])}`, say(at), series.text?.[point]),
    ),
    hoverinfo: "text",
    marker: { color, size: kind === "points" ? 7 : 4 },
  };
  if (kind === "bar") return { ...shared, type: "bar", marker: { color } };
  const dash = series.dashed ? "dash" : DASHES[Math.floor(index / theme.colors) % DASHES.length];
  return {
    ...shared,
    type: "scatter",
    mode:
      kind === "points"
        ? "markers"
        : x.length < (kind === "line" ? 30 : 2)
          ? "lines+markers"
          : "lines",
    line: { color, dash, width: 2, shape: kind === "step" ? "hv" : "linear" },
    ...(kind === "area" && {
      fillcolor: `${color}33`,
      ...(stacked ? { stackgroup: "all" } : { fill: "tozeroy" }),
    }),
  };
}

/** Markers sit in a strip of their own above the plot, each with a line down through it. */
function marking(markers, place, theme) {
  if (markers.length === 0) return { data: [], layout: {}, below: [0, 1] };
  const color = (marker) => theme.color(marker.tone ?? "idle");
  const symbols = ([name, group], index) => ({
    type: "scatter",
    mode: "markers",
    name: plain(shorten(name)),
    x: group.map((marker) => place(marker.x)),
    y: group.map(() => 0),
    yaxis: "y3",
    cliponaxis: false,
    hovertext: group.map((marker) => hover(name, marker.text)),
    hoverinfo: "text",
    marker: {
      color: group.map(color),
      size: 9,
      symbol: SHAPE_OF_TONE[group[0].tone] ?? SHAPES[index % SHAPES.length],
    },
  });
  const rule = (marker) => ({
    type: "line",
    layer: "below",
    x0: place(marker.x),
    x1: place(marker.x),
    yref: "paper",
    y0: 0,
    y1: 0.96,
    opacity: 0.6,
    line: { color: color(marker), width: 1, dash: "dot" },
  });
  return {
    data: [...Map.groupBy(markers, (marker) => marker.name)].map(symbols),
    layout: {
      shapes: markers.length <= 40 ? markers.map(rule) : [],
      yaxis3: { domain: [0.92, 1], range: [-1, 1], visible: false, fixedrange: true },
    },
    below: [0, 0.92],
  };
}

function frame(theme) {
  return {
    paper_bgcolor: theme.surface,
    plot_bgcolor: theme.surface,
    font: { family: theme.font, size: 12, color: theme.muted },
    margin: { t: 8, r: 16, b: 8, l: 8 },
    legend: {
      orientation: "h",
      x: 0,
      y: 1.02,
      yanchor: "bottom",
      traceorder: "normal",
      font: { color: theme.text },
    },
    hovermode: "closest",
    hoverlabel: {
      align: "left",
      bgcolor: theme.surface,
      bordercolor: theme.muted,
      font: { color: theme.text },
    },
  };
}

function axis({ title, time, category, whole, log, zero }, theme, values = []) {
  return {
    title: { text: plain(title ?? (time ? "Local time" : "")), standoff: 10, font: { size: 12 } },
    type: time ? "date" : category ? "category" : log ? "log" : "linear",
    rangemode: zero ? "tozero" : "normal",
    ...(whole && values.every((value) => Math.abs(value) <= 6) && { dtick: 1 }),
    ...(time && { nticks: 7 }),
    automargin: true,
    ticklabelstandoff: 4,
    exponentformat: "SI",
    zeroline: false,
    gridcolor: theme.line,
  };
}

/** Plotly has no time zones: it shows a date as it is written. */
function localTime(ms) {
  return `${moment(ms).slice(0, 10)} ${clock(ms)}${(ms % 1).toFixed(3).slice(2)}`;
}

function hover(...lines) {
  const wrapped = lines.flatMap(
    (line) => String(line ?? "").match(/.{1,72}(?=\s|$)|.{1,72}/g) ?? [],
  );
  return wrapped
    .slice(0, 10)
    .map((line) => plain(line.trim()))
    .join("<br>");
}

function shorten(text) {
  const letters = [...String(text)];
  return letters.length > TICK_LENGTH ? `${letters.slice(0, TICK_LENGTH - 1).join("")}…` : text;
}

/** Besides tags and entities, "%{...}" is a template to Plotly, and "$...$" is TeX. */
function plain(text) {
  return String(text).replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}
