// Charts, as pages describe them: each becomes Plotly's traces, and a table of the same data.
// Plotly reads some HTML in any text that it draws, so all text passes through `plain` here.

import { h } from "./dom.js";
import { figure } from "./figure.js";
import { clock, duration, instant, number, shorten } from "./format.js";

const SHAPE_OF_TONE = { bad: "x", good: "diamond", warn: "triangle-up" };
const SHAPES = ["triangle-down", "square", "circle", "star"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const LANE_HEIGHT = 26;
const MOST_LANES = 40; // Beyond this, lanes get thinner and only some are named.
const LABEL_LETTERS = 28;
// In pixels.
const AXIS_WIDTH = 80;
const LETTER_WIDTH = 7;
const LEGEND_ROW_HEIGHT = 19;
const NARROW_WIDTH = 500;
const TIME_TICK_WIDTH = 130;

/**
 * Series against `y`, or below it against `y2`. An axis is `{title, time, category, whole, zero}`,
 * a series is `{name, kind, x, y, tone, dashed, axis}`, and a marker is `{x, name, text, tone}`.
 * The kinds are line, step, bar and points. Times are Unix milliseconds.
 */
export function chart({ label, x = {}, y = {}, y2, series, markers = [], height = 260 }) {
  const place = (value) => (x.time ? localTime(value) : x.category ? plain(value) : value);
  const say = (value) => (x.time ? instant(value) : number(value));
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
    plot(theme, width) {
      const marks = marking(markers, place, theme);
      const upright = (options, name) => {
        const own = series.filter((each) => (each.axis ?? "y") === name);
        return axis(
          { zero: true, ...options },
          theme,
          own.flatMap((each) => each.y),
        );
      };
      const draw = (each, index) => trace(each, index, { place, say, theme });
      const data = [...series.map(draw), ...marks.data];
      return {
        data,
        layout: {
          ...frame(theme, data, width, height),
          ...marks.layout,
          showlegend: data.length > 1,
          bargap: 0.4,
          xaxis: {
            ...(x.time ? timeAxis(theme, width) : axis(x, theme)),
            anchor: y2 ? "y2" : "y",
            showgrid: false,
          },
          yaxis: { ...upright(y, "y"), domain: [y2 ? 0.38 : 0, marks.from] },
          ...(y2 && { yaxis2: { ...upright(y2, "y2"), domain: [0, 0.28] } }),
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
    `${instant(span.start)} to ${clock(span.end)}, ${duration(span.end - span.start)}`;
  const height = 100 + LANE_HEIGHT * Math.min(lanes.size, MOST_LANES);
  return figure({
    label,
    height,
    isEmpty: spans.length === 0,
    range,
    zoomLink,
    columns: [laneTitle ?? "Lane", "What", "Start", "Duration", "Detail"],
    rows: () =>
      spans.map((span) => [
        span.lane,
        span.name,
        instant(span.start),
        duration(span.end - span.start),
        span.href ? h("a", { href: span.href }, span.text) : span.text,
      ]),
    plot(theme, width) {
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
          name: caption(name),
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
      const data = [...[...Map.groupBy(spans, (span) => span.name)].map(bars), ...marks.data];
      return {
        data,
        layout: {
          ...frame(theme, data, width, height),
          ...marks.layout,
          showlegend: true,
          barmode: "overlay",
          xaxis: { ...timeAxis(theme, width), ...(range && { range: range.map(localTime) }) },
          yaxis: {
            ...axis({ title: width > NARROW_WIDTH ? laneTitle : "" }, theme),
            domain: [0, marks.from],
            tickvals: named.map(([, index]) => index),
            ticktext: named.map(([lane]) => caption(lane)),
            range: [lanes.size - 0.5, -0.5],
            fixedrange: true,
            showgrid: false,
          },
        },
      };
    },
  });
}

function trace(series, index, { place, say, theme }) {
  const { name = "", kind = "line", x, y } = series;
  const color = theme.color(series.tone, index);
  const shared = {
    name: caption(name),
    x: x.map(place),
    y,
    yaxis: series.axis ?? "y",
    hovertext: x.map((at, point) => hover(`${name}: ${number(y[point])}`, say(at))),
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
  };
}

/** Markers sit in a strip of their own, `from` that height up, each with a line down through it. */
function marking(markers, place, theme) {
  if (markers.length === 0) return { data: [], layout: {}, from: 1 };
  const color = (marker) => theme.color(marker.tone ?? "idle");
  const symbols = ([name, group], index) => ({
    type: "scatter",
    mode: "markers",
    name: caption(name),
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
    from: 0.92,
  };
}

function frame(theme, data, width, height) {
  return {
    width,
    height: height + LEGEND_ROW_HEIGHT * (legendRows(data, width - AXIS_WIDTH) - 1),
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

/** Roughly. Plotly takes a legend's room from the plot, and wraps it in columns of one width. */
function legendRows(data, width) {
  const widths = data
    .filter((each) => each.showlegend !== false)
    .map((each) => 45 + LETTER_WIDTH * Math.min(each.name.length, LABEL_LETTERS));
  if (widths.reduce((sum, each) => sum + each, 0) <= width) return 1;
  return Math.ceil(widths.length / Math.max(1, Math.floor(width / Math.max(...widths))));
}

function axis({ title = "", category, whole, zero }, theme, values = []) {
  const areBelow = (most) => values.every((value) => Math.abs(value) < most);
  return {
    title: { text: plain(title), standoff: 10, font: { size: 12 } },
    type: category ? "category" : "linear",
    rangemode: zero ? "tozero" : "normal",
    ...(whole && areBelow(5) && { dtick: 1 }),
    automargin: true,
    ticklabelstandoff: 4,
    exponentformat: areBelow(1) ? "e" : "SI", // A learning rate is 1e-5, not 10µ.
    zeroline: false,
    gridcolor: theme.line,
  };
}

function timeAxis(theme, width) {
  const nticks = Math.max(3, Math.round(width / TIME_TICK_WIDTH));
  return { ...axis({ title: "Local time" }, theme), type: "date", tickangle: 0, nticks };
}

/** Plotly has no time zones: it shows a date as it is written. */
function localTime(ms) {
  return instant(ms) + String(Math.floor((ms % 1) * 1000)).padStart(3, "0");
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

function caption(text) {
  return plain(shorten(text, LABEL_LETTERS));
}

/** Besides tags and entities, "%{...}" is a template to Plotly, and "$...$" is TeX. */
function plain(text) {
  return String(text).replace(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);
}
