// Finds the messages that have one id, wherever they are in a virtual host.

import { exchangeId, href, readQuery, traceHref, writeQuery } from "../core/address.js";
import { get, path } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { permissionIn, session } from "../core/session.js";
import { droppedHref, sourceName } from "../messages/dropped.js";
import { messageReader } from "../messages/reader.js";
import { choice, input } from "../widgets/fields.js";
import { aside, badge, button, empty, heading, link, nameText, notice } from "../widgets/parts.js";
import { dropReason } from "../widgets/traffic.js";

// The search pauses after so many, since an id that all messages share would fill the page.
const MOST_AT_ONCE = 20;
const SHOWN_BYTES = 20_000;
// For each state: its tone, the words before the place, and the tab that lists it there.
const STATES = {
  waiting: ["info", "in queue", "messages"],
  retrying: ["warn", "in queue", "retries"],
  delayed: ["info", "in exchange", "delayed"],
  dead_lettered: ["warn", "to queue", "messages"],
  kept: ["warn", "as a dead letter of queue", "dead-letters"],
  stored: ["info", "in stream", "messages"],
  dropped: ["bad"],
};

/** The list in which it can be acted on, in the console and in the API. */
function listOf(vhost, { state, kind, name }) {
  if (state === "dropped") return droppedHref({ vhost, kind, name });
  return href(`${kind}s`, vhost, kind === "exchange" ? exchangeId(name) : name, STATES[state][2]);
}

function result(vhost, message) {
  const { state, kind, reason, properties } = message;
  const [tone, words = `from ${kind}`] = STATES[state];
  const address = listOf(vhost, message);
  async function fetchWhole() {
    const whole = { id: message.id, truncate: message.payload_bytes };
    const { items } = await get(address.replace("#/", ""), whole);
    if (!items.length) throw new Error("This message is no longer here.");
    return items[0];
  }
  const reader = messageReader(vhost, message, fetchWhole);
  const searching = `${address}?${new URLSearchParams({ search: properties.message_id })}`;
  const place = [
    badge(state.replace("_", "-"), tone),
    ` ${words} `,
    link(searching, nameText(sourceName(message))),
    reason && aside(dropReason(reason)),
  ];
  return () => h("section.card", h("header", h("h2", place)), reader.render());
}

export function find(named) {
  const given = readQuery();
  let vhost = named;
  let search = null;

  async function goOn() {
    const mine = search;
    const most = mine.results.length + MOST_AT_ONCE;
    Object.assign(mine, { isRunning: true, problem: "" });
    try {
      while (mine.next !== null && mine.results.length < most) {
        const query = { message_id: mine.id, from: mine.next, truncate: SHOWN_BYTES };
        const { items, searched, ...rest } = await get(path`find/${mine.vhost}`, query);
        if (search !== mine) return;
        mine.results.push(...items.map((message) => result(mine.vhost, message)));
        Object.assign(mine, rest, { searched: mine.searched + searched });
        redraw();
      }
    } catch (error) {
      mine.problem = error.message;
    }
    mine.isRunning = false;
    redraw();
  }

  function start(id) {
    search = { vhost, id, results: [], searched: 0, next: "" };
    goOn();
  }

  function submit(event) {
    event.preventDefault();
    const { vhost: chosen, id } = Object.fromEntries(new FormData(event.target));
    vhost = chosen;
    // Under a new address the form is drawn anew, from `given`.
    given.id = id;
    history.replaceState(null, "", href("find", vhost));
    writeQuery({ id });
    start(id);
  }

  function form() {
    const allowed = session.vhosts.filter((name) => permissionIn(name));
    return h(
      "form.tracer",
      { onsubmit: submit },
      h(
        ".tracer-fields",
        choice("Virtual host", "vhost", allowed, vhost ?? session.vhost),
        input("Message id", "id", { class: "mono", value: given.id, required: true }),
        h(".actions", button("Find", null, { type: "submit", tone: "primary", symbol: "search" })),
      ),
    );
  }

  function progress() {
    const { isRunning, problem, next, results, searched, total, unacknowledged: held } = search;
    const small = (label, act) => [" ", button(label, act, { tone: "small" })];
    if (problem) return notice("bad", problem, small("Try again", goOn));
    if (next !== null) {
      const reached = total ? `Searched ${count(searched)} of ${count(total)}.` : "Searching…";
      const stop = () => (search = { ...search, isRunning: false });
      const action = isRunning ? small("Stop", stop) : small("Search further", goOn);
      return notice("info", reached, action);
    }
    const follow = link(traceHref(search.vhost, { message_id: search.id }), "Trace it");
    const found = results.length ? count(results.length) : "None";
    return notice(
      results.length ? "good" : "warn",
      `${found} found among ${plural(searched, "message")}. `,
      held > 0 && `Consumers hold ${count(held)} more, which cannot be searched. `,
      follow,
      " to see where it goes next.",
    );
  }

  function render() {
    const about = "Finds a message by its message_id, in all that you may read.";
    const advice = "It may be waiting, retrying, delayed, dead-lettered or dropped.";
    return [
      heading("Find", { about }),
      h(".card", form(), !search && empty("Where is my message?", advice)),
      search && [progress(), search.results.map((each) => each())],
    ];
  }

  return {
    title: "Find",
    render,
    opened: () => vhost && given.id && start(given.id),
    closed: () => (search = null),
  };
}
