// A list that the address filters, orders and pages, and the form that changes the address.

import { h } from "./dom.js";
import { count } from "./format.js";
import { notice, pager, sortable, table } from "./parts.js";
import { nameOf } from "./states.js";

const PAGE_ROWS = 50;

/**
 * A field is `{name, label, filter, options, type, onlyIfUsed}`. Its value, after `filter`, is a filter of the
 * API; with `options`, it is one of those states. A column with `orderBy` can be sorted.
 */
export async function listing(
  view,
  { path, label, filters = [], fields = [], columns, order: usual, key, empty },
) {
  const order = view.params.order_by ?? usual;
  const used = fields.filter((field) => view.params[field.name]);
  const page = await view.api(path, {
    filter: [...filters, ...used.map((field) => field.filter + view.params[field.name])],
    order_by: order,
    limit: PAGE_ROWS,
    offset: view.params.offset,
  });
  const sorted = columns.map((column) => ({
    ...column,
    sort: column.orderBy && sortable(view, column.orderBy, order),
  }));
  return {
    rows: page.rows,
    content: [
      fields.length > 0 && form(view, fields, used),
      page.dropped > 0 &&
        notice(
          `${count(page.dropped)} rows that might match are no longer kept. Counts stay exact.`,
        ),
      table(label, sorted, page.rows, {
        key,
        empty: used.length ? "Nothing matches these filters." : empty,
      }),
      pager(view, page, PAGE_ROWS),
    ],
  };
}

function form(view, fields, used) {
  const cleared = Object.fromEntries([
    ...fields.map((field) => [field.name, null]),
    ["offset", null],
  ]);
  const shown = fields.filter((field) => !field.onlyIfUsed || used.includes(field));
  return h(
    "form",
    { class: "filters", role: "search" },
    shown.map((field) => control(field, view.params[field.name] ?? "")),
    h("button", { type: "submit" }, "Filter"),
    h(
      "a",
      { class: "button", href: view.with(cleared), "aria-disabled": used.length === 0 && "true" },
      "Clear",
    ),
  );
}

function control({ name, label, options, type = "search" }, value) {
  const id = `filter-${name}`;
  const option = (state) =>
    h(
      "option",
      { value: state, selected: state === value, "data-key": state },
      state ? nameOf(state) : "Any",
    );
  return h(
    "div",
    { "data-key": name },
    h("label", { for: id }, label),
    options
      ? h("select", { id, name }, [...new Set(["", ...options, value])].map(option))
      : h("input", {
          id,
          name,
          type,
          value,
          step: type === "number" && "any",
          autocomplete: "off",
        }),
  );
}
