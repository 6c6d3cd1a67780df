// Pages through waiting messages without taking them: a list to select from, beside a reader.

import { readQuery, writeQuery } from "../core/address.js";
import { get } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { bytes, count, plural } from "../core/format.js";
import { live, refresh } from "../core/live.js";
import { badge, button, empty, moment, muted, notice, searchBox } from "../widgets/parts.js";
import { reportFailure } from "../widgets/toast.js";
import { preview } from "./body.js";
import { deathBadge } from "./deaths.js";
import { messageReader } from "./reader.js";
import { messageSelection } from "./selection.js";

const PAGE_SIZE = 25;
const PREVIEW_BYTES = 20_000;
const TYPING_PAUSE_MS = 250;
const FIRST = [{ offset: 0 }];

/** `source()` is the API's list, and `actions(pick)` gives the buttons for a selection. */
export function messageBrowser({ vhost, source, actions, whenEmpty, isStream = () => false }) {
  const selected = messageSelection();
  let { search = "", stream_offset, since } = readQuery();
  // Where each page so far began, since a search's pages are of no fixed length.
  let starts = stream_offset || since ? [{ stream_offset, since }] : FIRST;
  let changesSeen = live.changes;
  let page, reader, typing;
  // How far the counting of all matches has come.
  let tally = null;
  let isReading = false;
  let isDue = true;

  // The list stands still under someone who reads or selects, and a search is too dear to repeat.
  const isHeld = () => isReading || selected.size() > 0 || search !== "";

  const hold = () => (isReading = true);

  async function load() {
    if (changesSeen !== live.changes) [changesSeen, isDue] = [live.changes, true];
    if (!isDue && isHeld()) return;
    const wasDue = isDue;
    const query = { ...starts.at(-1), search, as_of: selected.asOf() };
    isDue = false;
    try {
      const found = await get(source(), { ...query, count: PAGE_SIZE, truncate: PREVIEW_BYTES });
      if (!wasDue && isHeld()) return;
      // What is acted on must be what is seen.
      if (page?.query.search !== query.search || selected.asOf() !== query.as_of) clearSelection();
      if (!found.total) clearSelection();
      page = { ...found, query };
    } catch (error) {
      isDue = true;
      throw error;
    }
    if (!page.items.some(({ id }) => id === reader?.id)) read(page.items[0]);
  }

  function reload(pages = starts) {
    starts = pages;
    writeQuery({ stream_offset: pages[0].stream_offset, since: pages[0].since });
    isReading = false;
    isDue = true;
    return refresh();
  }

  function turnPage() {
    const start = { offset: page.next_offset, from: page.next };
    return start.from !== starts.at(-1).from && reload([...starts, start]);
  }

  function turnBack() {
    const before = [{ offset: Math.max(page.offset - PAGE_SIZE, 0) }];
    return reload(starts.length > 1 ? starts.slice(0, -1) : before);
  }

  function streamJumps() {
    const jump = (start) => reload([start]);
    const toOffset = ({ target }) => target.validity.valid && jump({ stream_offset: target.value });
    const toTime = ({ target }) => target.value && jump({ since: Date.parse(target.value) });
    const field = (label, props) => h("label.jump", label, h("input", props));
    return h(
      ".toolbar.jumps",
      button("Oldest", () => reload(FIRST), { tone: "small" }),
      button("Newest", () => jump({ stream_offset: -PAGE_SIZE }), { tone: "small" }),
      field("From offset", { type: "number", min: 0, onchange: toOffset }),
      field("From time", { type: "datetime-local", step: 1, onchange: toTime }),
    );
  }

  function read(message) {
    const fetchWhole = async () => {
      const { items } = await get(source(), { id: message.id, truncate: message.payload_bytes });
      if (!items.length) throw new Error("This message is no longer waiting here.");
      return items[0];
    };
    reader = message && messageReader(vhost, message, fetchWhole);
  }

  function clearSelection() {
    selected.clear();
    tally = null;
  }

  async function selectAllMatches() {
    const { as_of, query } = page;
    const [mine, shownPage] = [{ size: 0, offset: 0 }, live.page];
    tally = mine;
    try {
      do {
        const { offset, from } = mine;
        const found = await get(source(), {
          tally: true,
          search: query.search,
          as_of,
          offset,
          from,
        });
        if (tally !== mine || live.page !== shownPage) return;
        mine.size += found.matched;
        Object.assign(mine, { offset: found.next_offset, from: found.next });
        redraw();
      } while (mine.from);
      selected.takeWhole({ as_of, search: query.search, size: mine.size });
    } catch (error) {
      reportFailure(error);
    }
    if (tally === mine) tally = null;
  }

  function onSearch(text) {
    search = text;
    writeQuery({ search });
    clearSelection();
    clearTimeout(typing);
    typing = setTimeout(() => reload(FIRST), TYPING_PAUSE_MS);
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
    const onchange = (event) => {
      tally = null;
      selected.set([message], event.target.checked);
    };
    const onclick = (event) => {
      hold();
      if (reader?.id !== message.id) read(message);
      // In a narrow window the reader lies below the list.
      const panes = event.target.closest(".panes");
      if (getComputedStyle(panes).display === "block") panes.scrollIntoView();
    };
    const isOpen = reader?.id === message.id;
    return h(
      "li",
      { key: message.id, class: isOpen && "open" },
      h("input", {
        type: "checkbox",
        "aria-label": `Select message ${index + 1}`,
        checked: selected.has(message),
        onchange,
      }),
      h(
        "button",
        { type: "button", onclick, "aria-current": isOpen },
        h(
          "span.summary",
          message.offset != null && h("span.offset", { title: "Offset" }, String(message.offset)),
          h("bdi.key", message.routing_key || muted("(no key)")),
          deathBadge(message),
          message.failures > 0 && badge(plural(message.failures, "failure"), "warn"),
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

  function widening() {
    const { total, as_of, query } = page;
    if (tally) return muted(`Counting matches: ${count(tally.size)} in ${count(tally.offset)}…`);
    if (selected.asOf() || (!page.offset && page.next === null)) return null;
    const takeAll = () => selected.takeWhole({ as_of, size: total });
    return query.search
      ? button("Select all matches", selectAllMatches, { tone: "small" })
      : button(`Select all ${count(total)}`, takeAll, { tone: "small" });
  }

  function selectionBar() {
    const size = selected.size();
    const isPageSelected = page.items.every(selected.has);
    const finish = () => {
      clearSelection();
      reload(FIRST);
    };
    const onchange = (event) => {
      tally = null;
      selected.set(page.items, event.target.checked);
    };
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
      isPageSelected && widening(),
      size > 0 && button("Select none", clearSelection, { tone: "small" }),
      h(
        ".actions",
        size > 0
          ? !tally && actions({ ...selected.pick(), finish })
          : muted("Looking changes nothing: messages keep their place and their flags."),
      ),
    );
  }

  function nothingFound() {
    const first = button("Go to the first", () => reload(FIRST));
    if (!page.query.search) return empty("No messages on this page", null, first);
    if (page.next !== null) return null;
    if (page.offset > 0) return empty("No more matches", null, first);
    return empty(
      "No message matches",
      "The search looks in routing keys, properties, headers and bodies.",
    );
  }

  /** A search ends at a full page, or when its time is up. */
  function unfinished() {
    const { query, next_offset: reached, total } = page;
    if (!query.search || reached === null) return null;
    return notice(
      "info",
      `The search stopped after message ${count(reached)} of ${count(total)}. `,
      button("Search further", turnPage, { tone: "small" }),
    );
  }

  function render() {
    const { items, total, next, query, searched, offset } = page;
    if (!total && !search && !query.search) return h(".card", whenEmpty());
    const range = `${count(offset + 1)}–${count(offset + searched)} of ${count(total)}`;
    const found = `${count(items.length)} found in ${searched < total ? range : plural(total, "message")}`;
    return h(
      ".card.browser",
      h(
        ".toolbar",
        searchBox("Search messages", search, onSearch),
        h("span.tally", searched > 0 && (query.search ? found : range)),
        isHeld() &&
          badge("not updating", "", "The list stands still while you read, select or search"),
        button("Refresh", () => reload(), { tone: "small" }),
        (offset > 0 || next !== null) && [
          button("Previous", turnBack, { tone: "small", disabled: !offset }),
          button("Next", turnPage, { tone: "small", disabled: next === null }),
        ],
      ),
      isStream() && streamJumps(),
      unfinished(),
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
