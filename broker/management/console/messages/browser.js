// Pages through waiting messages without taking them: a list to select from, beside a reader.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, plural } from "../core/format.js";
import { refresh } from "../core/live.js";
import { badge, button, empty, moment, muted, searchBox } from "../widgets/parts.js";
import { preview } from "./body.js";
import { deathBadge } from "./deaths.js";
import { messageReader } from "./reader.js";

const PAGE_SIZE = 25;
const PREVIEW_BYTES = 20_000;
const TYPING_PAUSE_MS = 250;

/** `source()` is the API's list, and `actions(pick)` gives the buttons for a selection. */
export function messageBrowser({ vhost, source, actions, whenEmpty }) {
  const selected = new Map();
  let isAllSelected = false;
  let search = "";
  // Where each page so far began, since a search's pages are of no fixed length.
  let offsets = [0];
  let page, reader, typing;
  let isReading = false;
  let isDue = true;

  // The list stands still under someone who reads or selects, and a search is too dear to repeat.
  const isHeld = () => isReading || selected.size > 0 || search !== "";

  const hold = () => (isReading = true);

  async function load() {
    if (!isDue && isHeld()) return;
    const wasDue = isDue;
    const query = { offset: offsets.at(-1), count: PAGE_SIZE, search, truncate: PREVIEW_BYTES };
    isDue = false;
    try {
      const found = await get(source(), query);
      if (!wasDue && isHeld()) return;
      page = { ...found, query };
    } catch (error) {
      isDue = true;
      throw error;
    }
    if (!page.items.some(({ id }) => id === reader?.id)) read(0);
  }

  function reload(pages = offsets) {
    offsets = pages;
    isReading = false;
    isDue = true;
    return refresh();
  }

  function read(index) {
    const { query, items } = page;
    const message = items[index];
    const fetchWhole = async () => {
      const skipped = index && (await get(source(), { ...query, count: index, truncate: 1 }));
      const offset = index ? skipped.next_offset : query.offset;
      const found = await get(source(), {
        ...query,
        offset,
        count: 1,
        truncate: message.payload_bytes,
      });
      if (found.items[0]?.id !== message.id)
        throw new Error("The message has moved on. Refresh the list.");
      return found.items[0];
    };
    reader = message && messageReader(vhost, message, fetchWhole);
  }

  function select(messages, isSelected) {
    isAllSelected = false;
    for (const message of messages) {
      if (isSelected) selected.set(message.id, message);
      else selected.delete(message.id);
    }
  }

  const clearSelection = () => select([...selected.values()], false);

  function onSearch(text) {
    search = text;
    // What is acted on must be what is seen.
    clearSelection();
    clearTimeout(typing);
    typing = setTimeout(() => reload([0]), TYPING_PAUSE_MS);
  }

  function onkeydown(event) {
    const row = event.target.closest("li");
    const next = { ArrowDown: row?.nextElementSibling, ArrowUp: row?.previousElementSibling }[
      event.key
    ];
    if (!next) return;
    event.preventDefault();
    next.querySelector("button").focus();
    next.querySelector("button").click();
  }

  function row(message, index) {
    const onchange = (event) => select([message], event.target.checked);
    const onclick = () => {
      hold();
      if (reader?.id !== message.id) read(index);
    };
    const isOpen = reader?.id === message.id;
    return h(
      "li",
      { key: message.id, class: isOpen && "open" },
      h("input", {
        type: "checkbox",
        "aria-label": `Select message ${index + 1}`,
        checked: isAllSelected || selected.has(message.id),
        onchange,
      }),
      h(
        "button",
        { type: "button", onclick, "aria-current": isOpen },
        h(
          "span.summary",
          h("bdi.key", message.routing_key || muted("(no key)")),
          deathBadge(message),
          message.payload_encoding === "base64" && badge("binary"),
          h(
            "span.when",
            message.due_at ? ["due ", moment(message.due_at)] : bytes(message.payload_bytes),
          ),
        ),
        h("span.preview", preview(message) || "(empty)"),
      ),
    );
  }

  function selectionBar() {
    const size = isAllSelected ? page.total : selected.size;
    const isPageSelected = page.items.every(({ id }) => isAllSelected || selected.has(id));
    const finish = () => {
      clearSelection();
      reload([0]);
    };
    const selection = isAllSelected ? { all: true } : { ids: [...selected.keys()] };
    const onchange = (event) =>
      event.target.checked ? select(page.items, true) : clearSelection();
    const canWiden = isPageSelected && !isAllSelected && !search && size < page.total;
    return h(
      ".selection",
      { class: size > 0 && "active" },
      h(
        "label.check",
        h("input", {
          type: "checkbox",
          "aria-label": "Select this page",
          checked: isPageSelected,
          indeterminate: size && !isPageSelected,
          onchange,
        }),
        size ? `${count(size)} selected` : "Select",
      ),
      canWiden &&
        button(`Select all ${count(page.total)}`, () => (isAllSelected = true), { tone: "small" }),
      h(
        ".actions",
        size > 0
          ? actions({ selection, size, finish, messages: [...selected.values()] })
          : muted("Looking changes nothing: messages keep their place and their flags."),
      ),
    );
  }

  function nothingFound() {
    if (!page.query.search)
      return empty(
        "No messages on this page",
        null,
        button("Go to the first", () => reload([0])),
      );
    if (page.next_offset === null)
      return empty(
        "No message matches",
        "The search looks in routing keys, properties, headers and bodies.",
      );
    const more = button("Search further", () => reload([...offsets, page.next_offset]));
    return empty(`No match up to message ${count(page.next_offset)}`, null, more);
  }

  function render() {
    const { items, total, next_offset: next, query } = page;
    if (!total && !search && !query.search) return h(".card", whenEmpty());
    const range = `${count(query.offset + 1)}–${count(query.offset + items.length)} of ${count(total)}`;
    return h(
      ".card.browser",
      h(
        ".toolbar",
        searchBox("Search messages", search, onSearch),
        h(
          "span.tally",
          query.search
            ? `${count(items.length)} found here, among ${plural(total, "message")}`
            : items.length > 0 && range,
        ),
        isHeld() &&
          badge("not updating", "", "The list stands still while you read, select or search"),
        button("Refresh", () => reload(), { tone: "small" }),
        (offsets.length > 1 || next !== null) && [
          button("Previous", () => reload(offsets.slice(0, -1)), {
            tone: "small",
            disabled: offsets.length === 1,
          }),
          button("Next", () => next > offsets.at(-1) && reload([...offsets, next]), {
            tone: "small",
            disabled: next === null,
          }),
        ],
      ),
      items.length
        ? [
            selectionBar(),
            h(
              ".panes",
              { onfocusin: hold, onpointerdown: hold },
              h("ol.messages", { onkeydown, "aria-label": "Messages" }, items.map(row)),
              reader.render(),
            ),
          ]
        : nothingFound(),
    );
  }

  return { load, render };
}
