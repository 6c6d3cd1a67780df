// Tables, and lists that filter, sort and page them. No more than a page is ever drawn.

import { readQuery, writeQuery } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, rateOf } from "../core/format.js";
import { refresh } from "../core/live.js";
import { mixesVhosts } from "../core/session.js";
import { button, empty, notice, number, rate, searchBox } from "./parts.js";

const PAGE_SIZE = 50;
const INNER_PAGE_SIZE = 15;

const collator = new Intl.Collator(undefined, { numeric: true });
const identity = (row) => JSON.stringify([row.vhost, row.name]);

/**
 * A column is `{label, cell(row), sort: "field.path", numeric, minor, folds}`. In a narrow window a
 * minor one is hidden, and of one with `folds(row)` that is shown under the first.
 */
export function table(
  columns,
  rows,
  { key = identity, header = ({ label }) => label, order } = {},
) {
  const shown = columns.filter(Boolean);
  const classes = (column) => [
    column.numeric && "numeric",
    (column.minor || column.folds) && "minor",
  ];
  const head = (column) =>
    h(
      "th",
      { key: column.label, scope: "col", class: classes(column), "aria-sort": order?.(column) },
      header(column),
    );
  const folded = (row) =>
    shown.filter(({ folds }) => folds).map(({ folds }) => h("small.folded", folds(row)));
  const cell = (row) => (column, index) => {
    const content = [column.cell(row), !index && folded(row)];
    return h("td", { key: column.label, class: classes(column) }, content);
  };
  return h(
    ".table-scroll",
    h(
      "table",
      h("thead", h("tr", shown.map(head))),
      h(
        "tbody",
        rows.map((row) => h("tr", { key: key(row) }, shown.map(cell(row)))),
      ),
    ),
  );
}

export function vhostColumn(cell = (row) => row.vhost) {
  const folds = (row) => `in ${cell(row)}`;
  return mixesVhosts() && { label: "Virtual host", cell, sort: "vhost", folds };
}

export function rateColumn(label, name, minor = true) {
  const sort = `message_stats.${name}_details.rate`;
  return { label, sort, minor, numeric: true, cell: (object) => rate(rateOf(object, name)) };
}

export function countColumn(label, field, minor = false) {
  return { label, minor, sort: field, numeric: true, cell: (object) => number(object[field]) };
}

export function actionColumn(cell) {
  const label = h("span.unseen", "Actions");
  return { label, numeric: true, cell: (row) => h(".row-actions", cell(row)) };
}

function compareBy(field, sign) {
  const valueOf = (row) => field.split(".").reduce((value, part) => value?.[part], row) ?? 0;
  return (left, right) => {
    const [a, b] = [valueOf(left), valueOf(right)];
    return sign * (typeof a === "number" && typeof b === "number" ? a - b : collator.compare(a, b));
  };
}

/**
 * With `source()` and any `query`, the broker does the work in `load()`. Otherwise the rows are
 * handed to `render`, and `text(row)` is what the filter looks in. An `inner` list is a part of a
 * page, and its `id` sets its state apart in the address.
 */
export function list(settings) {
  const { noun, columns, whenEmpty, source, text = (row) => row.name, key, inner } = settings;
  const prefix = inner ? `${settings.id ?? noun}.` : "";
  const size = inner ? INNER_PAGE_SIZE : PAGE_SIZE;
  const given = (name) => readQuery()[prefix + name] ?? "";
  const state = {
    filter: given("filter"),
    regex: given("regex"),
    sort: given("sort"),
    reverse: given("reverse"),
    page: Math.max(Number.parseInt(given("page")) || 1, 1),
  };
  let fetched = null;

  function remember() {
    const entries = Object.entries({ ...state, page: state.page > 1 && state.page });
    writeQuery(Object.fromEntries(entries.map(([name, value]) => [prefix + name, value])));
  }

  function change(changes) {
    Object.assign(state, { page: 1 }, changes);
    remember();
    if (source) refresh();
  }

  async function load() {
    const { page, filter, sort, reverse } = state;
    try {
      const asked = { page, page_size: size, name: filter, sort, sort_reverse: reverse };
      fetched = await get(source(), { ...settings.query, ...asked, use_regex: state.regex, labels: true });
    } catch (error) {
      if (error.status !== 400 || (page === 1 && !state.regex)) throw error;
      // Past the first page, the list has shrunk. On it, the filter is at fault.
      state.page = 1;
      if (page > 1) return load();
      fetched = { items: [], page, filtered_count: 0, flaw: error.message };
    }
  }

  function pageOf(rows) {
    const wanted = state.filter.toLowerCase();
    const matching = rows.filter((row) => text(row).toLowerCase().includes(wanted));
    if (state.sort) matching.sort(compareBy(state.sort, state.reverse ? -1 : 1));
    state.page = Math.min(state.page, Math.ceil(matching.length / size) || 1);
    const items = matching.slice((state.page - 1) * size, state.page * size);
    return { items, page: state.page, filtered_count: matching.length, total_count: rows.length };
  }

  function header({ label, sort, numeric }) {
    if (!sort) return label;
    // The largest numbers are the interesting ones.
    const reverse = state.sort === sort ? !state.reverse : numeric;
    const onclick = () => change({ sort, reverse: reverse ? "true" : "" });
    return h("button.sort", { type: "button", onclick }, label);
  }

  function order({ sort }) {
    if (!sort || sort !== state.sort) return null;
    return state.reverse ? "descending" : "ascending";
  }

  function regexSwitch() {
    const onchange = (event) => change({ regex: event.target.checked ? "true" : "" });
    return h(
      "label.check.muted",
      h("input", { type: "checkbox", checked: state.regex, onchange }),
      "Regex",
    );
  }

  function render(rows) {
    const {
      items,
      page,
      filtered_count: matching,
      total_count: total,
      flaw,
    } = rows ? pageOf(rows) : fetched;
    if (!total && !state.filter) return whenEmpty();
    const first = (page - 1) * size;
    const range = matching > size && `${count(first + 1)}–${count(first + items.length)} of `;
    const turn = (label, step, disabled) =>
      button(label, () => change({ page: page + step }), { tone: "small", disabled });
    return [
      (!inner || total > size || state.filter) &&
        h(
          ".toolbar",
          searchBox(`Filter ${noun}s`, state.filter, (filter) => change({ filter })),
          source && regexSwitch(),
          h("span.tally", range, plural(matching, noun)),
          range && [turn("Previous", -1, page === 1), turn("Next", 1, first + size >= matching)],
        ),
      flaw && notice("bad", flaw),
      items.length
        ? table(columns(), items, { key, header, order })
        : empty(
            `No ${noun} matches`,
            null,
            button("Clear the filter", () => change({ filter: "" })),
          ),
    ];
  }

  remember();
  return { load, render };
}
