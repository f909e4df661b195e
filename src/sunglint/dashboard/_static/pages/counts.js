// Exact counts by state, as tiles and as a table's columns. Each count links to its rows.

import { h } from "../dom.js";
import { count } from "../format.js";
import { pager, table, tiles } from "../parts.js";
import { nameOf } from "../states.js";

const PAGE_ROWS = 100;

export function totalOf(counts) {
  return Object.values(counts).reduce((sum, each) => sum + each, 0);
}

/** The `usual` states, in their order, and then any other that occurs. */
export function statesOf(counts, usual) {
  return [...new Set([...usual, ...Object.keys(counts).sort()])];
}

export function stateTiles(view, label, counts, states) {
  const rows = (state) => view.link(view.page, null, { show: "list", state });
  return tiles([
    { label, value: count(totalOf(counts)), href: rows(null) },
    ...states.map((state) => ({
      label: nameOf(state),
      value: count(counts[state] ?? 0),
      href: rows(state),
    })),
  ]);
}

/** The summary's page that the address asks for, if it is on show, and else just its totals. */
export function fetchSummary(view, isShown) {
  return view.api(
    `summary/${view.page}`,
    isShown ? { limit: PAGE_ROWS, offset: view.params.offset } : { limit: 1 },
  );
}

export function countsTable(view, summary, { label, name, states, extra = [] }) {
  const link = (row, state, text) =>
    h("a", { href: view.link(view.page, null, { show: "list", name: name(row), state }) }, text);
  const column = (state) => ({
    label: nameOf(state),
    numeric: true,
    cell: (row) =>
      row.state_counts[state]
        ? link(row, state, count(row.state_counts[state]))
        : h("span", { class: "muted" }, "0"),
  });
  const columns = [
    { label, cell: (row) => link(row, null, name(row)) },
    { label: "Total", numeric: true, cell: (row) => count(row.total) },
    ...states.map(column),
    ...extra,
  ];
  return [
    table(`Counts by ${label.toLowerCase()}`, columns, summary.rows, { key: name }),
    pager(view, summary, PAGE_ROWS),
  ];
}
