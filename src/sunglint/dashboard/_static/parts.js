// The pieces that pages are made of.

import { h } from "./dom.js";
import { MISSING, count, printed } from "./format.js";
import { nameOf, toneOf } from "./states.js";

const UNCUT_LETTERS = 30; // A cell with more may end in an ellipsis.

/** A page's title. `parent` is a link back to its list, and `aside` stands beside the title. */
export function heading(title, { parent, aside, about } = {}) {
  return h(
    "header",
    { class: "heading" },
    parent && h("a", { class: "parent", href: parent.href }, parent.label),
    h("div", {}, h("h1", {}, title), aside),
    about && note(about),
  );
}

export function card(title, ...children) {
  return h(
    "section",
    { class: "card", "data-key": title, "aria-label": title },
    h("h2", {}, title),
    children,
  );
}

export function columns(...cards) {
  return h("div", { class: "columns", "data-key": "columns" }, cards);
}

export function note(...children) {
  return h("p", { class: "note" }, children);
}

/** Something that the reader must not miss, such as that rows are lacking. */
export function notice(...children) {
  return h("p", { class: "notice", "data-key": "notice" }, children);
}

export function empty(title, ...children) {
  return h(
    "div",
    { class: "empty", "data-key": "empty" },
    h("h2", {}, title),
    h("div", {}, children),
  );
}

export function tiles(items) {
  const tile = ({ label, value, hint, href }) =>
    h(
      "div",
      { class: "tile" },
      h("dt", {}, label),
      h("dd", { class: "value" }, href ? h("a", { href }, value) : (value ?? MISSING)),
      hint && h("dd", { class: "muted" }, hint),
    );
  return h("dl", { class: "tiles", "data-key": "tiles" }, items.filter(Boolean).map(tile));
}

export function badge(state, tone = toneOf(state)) {
  return h("span", { class: `badge ${tone}`, title: state }, nameOf(state));
}

/** Pairs of a label and a value. Those without a value are left out. */
export function facts(entries) {
  const known = entries.filter(([, value]) => value || value === 0);
  const fact = ([label, value]) =>
    h("div", { "data-key": label }, h("dt", {}, label), h("dd", {}, value));
  return h("dl", { class: "facts" }, known.map(fact));
}

export function meter(used, total, label) {
  return h("progress", { value: used || 0, max: total || 1, "aria-label": label });
}

/** Text whose lines matter, such as a log. It takes the focus, so that keys can scroll it. */
export function pre(label, text) {
  return h("pre", { tabindex: 0, role: "group", "aria-label": label }, printed(text));
}

export function tabs(label, items) {
  const tab = (item) =>
    h("a", { href: item.href, "aria-current": item.current ? "true" : null }, item.label);
  return h("nav", { class: "tabs", "aria-label": label }, items.map(tab));
}

/** A link that shows an id. Ray's ids are long, and differ at either end. */
export function idLink(href, id) {
  return h("a", { class: "mono", href, title: id }, shortId(id));
}

export function idText(id) {
  return id && h("code", { title: id }, shortId(id));
}

function shortId(id) {
  return id.length > 16 ? `${id.slice(0, 8)}…${id.slice(-7)}` : id;
}

/**
 * A column is `{label, cell(row), numeric, wide, sort}`; `sortable` makes its `sort`.
 * With `key(row)`, a row keeps its element while others come and go.
 */
export function table(label, columns, rows, { empty = "None.", key } = {}) {
  if (rows.length === 0) return note(empty);
  const shown = columns.filter(Boolean);
  const kind = (column) => (column.numeric ? "numeric" : column.wide ? "wide" : null);
  const head = (column) =>
    h(
      "th",
      { scope: "col", class: kind(column), "aria-sort": column.sort?.direction },
      column.sort ? h("a", { href: column.sort.href }, column.label) : column.label,
    );
  const cell = (column, row) => {
    const element = h("td", { class: kind(column) }, column.cell(row) ?? MISSING);
    if (!column.wide && element.textContent.length > UNCUT_LETTERS)
      element.title = element.textContent;
    return element;
  };
  const line = (row) =>
    h(
      "tr",
      { "data-key": key?.(row) },
      shown.map((column) => cell(column, row)),
    );
  return h(
    "div",
    { class: "scroller" },
    h(
      "table",
      { "aria-label": label },
      h("thead", {}, h("tr", {}, shown.map(head))),
      h("tbody", {}, rows.map(line)),
    ),
  );
}

/** A column's link for ordering by `name`. `order` is the present one, with "-" if it descends. */
export function sortable(view, name, order) {
  const direction = order === name ? "ascending" : order === `-${name}` ? "descending" : null;
  return {
    direction,
    href: view.with({ order_by: direction === "descending" ? name : `-${name}`, offset: null }),
  };
}

/** For one of the API's paged answers, which was asked for with `limit`. */
export function pager(view, { rows, next_offset: nextOffset, total }, limit) {
  const [offset, shown] = [Number(view.params.offset ?? 0), rows.length];
  if (shown === 0 && offset === 0) return null;
  const step = (label, to) =>
    h(
      "a",
      // At either end it stays a link, to this same page, so that it keeps the focus.
      {
        class: "button",
        href: view.with({ offset: (to ?? offset) || null }),
        "aria-disabled": to === null && "true",
      },
      label,
    );
  const range = shown
    ? `Rows ${count(offset + 1)} to ${count(offset + shown)}`
    : "Past the last row";
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages of rows" },
    h("span", { class: "muted" }, range, Number.isInteger(total) && ` of ${count(total)}`),
    (offset > 0 || nextOffset > 0) && [
      step("Previous", offset > 0 ? Math.max(0, offset - limit) : null),
      step("Next", nextOffset ?? null),
    ],
  );
}
