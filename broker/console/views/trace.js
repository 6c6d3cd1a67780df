// Follows live messages, one row for each with all that becomes of it.

import { href, readQuery, writeQuery } from "../core/address.js";
import { follow, path } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { bytes, clockTime, count, peerAddress, plural } from "../core/format.js";
import { live } from "../core/live.js";
import { permissionIn, session } from "../core/session.js";
import { unescaped } from "../messages/body.js";
import { choice, input } from "../widgets/fields.js";
import {
  badge,
  button,
  empty,
  exchangeLink,
  heading,
  muted,
  nameCode,
  notice,
  pairs,
  queueLink,
} from "../widgets/parts.js";
import { table } from "../widgets/table.js";

const MOST_ROWS = 200;
const MOST_STEPS = 30;
const NAMED_QUEUES = 5;
const REDRAW_MS = 200;
const FILTERS = ["exchange", "routing_key", "queue", "message_id"];
const TONES = {
  acknowledged: "good",
  delivered: "info",
  requeued: "warn",
  postponed: "warn",
  kept: "warn",
  returned: "warn",
  dead_lettered: "warn",
  dropped: "bad",
};
const BY_CAUSE = { publish: "published", delay: "released" };
const REASONS = {
  maxlen: "over the queue's length limit",
  delivery_limit: "over the queue's delivery limit",
  refused: "the queue is full",
  unroutable: "no route",
  cycle: "its only route is a cycle",
  channel_closed: "its channel closed",
  deleted: "the queue is deleted",
};

function route(vhost, { queues, other_queues: others, delayed }) {
  const rest = others + Math.max(queues.length - NAMED_QUEUES, 0);
  const places = queues.slice(0, NAMED_QUEUES).map((name) => queueLink(vhost, name));
  if (rest) places.push(`${count(rest)} more`);
  if (delayed) places.push("a delay");
  return ["to ", places.length ? places.map((each, at) => [at > 0 && ", ", each]) : "no queue"];
}

function party({ event, user, consumer_tag: tag, connection, channel }) {
  const peer = channel ? ` at ${peerAddress({ name: connection })} (${channel})` : "";
  const words = [event === "delivered" ? " to " : " by ", h("bdi", user || "the operator"), peer];
  return muted(words, tag && [", consumer ", h("bdi", tag)]);
}

function step(vhost, line) {
  const { event, cause, reason } = line;
  const label = event === "routed" ? (BY_CAUSE[cause] ?? event) : event.replace("_", "-");
  const marks = [
    REASONS[reason] ?? reason,
    line.redelivered && "again",
    line.no_ack && "auto-ack",
    event === "postponed" && `until ${clockTime(line.due_at)}`,
  ];
  return h(
    "li",
    badge(label, TONES[event]),
    " ",
    event === "routed" ? route(vhost, line) : line.queue != null && queueLink(vhost, line.queue),
    line.user != null && party(line),
    marks.some(Boolean) && ` (${marks.filter(Boolean).join(", ")})`,
  );
}

function summary(vhost, { first }) {
  if (first.message == null) return muted(plural(first.count, "message"), ", not read");
  const { headers, ...properties } = first.properties ?? {};
  const all = { ...properties, ...headers };
  const text = first.payload_encoding === "string" && unescaped(first.payload);
  return [
    h("div", exchangeLink(vhost, first.exchange), " ", nameCode(first.routing_key)),
    h(
      ".trace-body",
      muted(bytes(first.payload_bytes), " "),
      text && h("code", h("bdi", text), first.truncated && "…"),
    ),
    Object.keys(all).length > 0 && h("details", h("summary", "Properties"), pairs(all)),
  ];
}

function fate(vhost, { steps, skipped }) {
  const shown = steps.map((line) => step(vhost, line));
  if (skipped) shown.splice(1, 0, h("li", muted(`${plural(skipped, "step")} left out`)));
  return h("ol.trace-steps", shown);
}

export function trace(named) {
  const given = readQuery();
  const rows = new Map(); // The oldest first.
  let vhost = named;
  let running = null; // Aborts the request.
  let wanted = null; // The filters to follow, unless updates are paused.
  let isStarted = false;
  let problem = "";
  let lost = 0;
  let bulks = 0;
  let requests = 0; // Each numbers its messages anew.
  let redrawing = null;

  function add(line) {
    const key = line.message == null ? `bulk ${++bulks}` : `${requests} ${line.message}`;
    // The rest of a message that has scrolled away would come back as a row with no beginning.
    if (!rows.has(key) && line.message != null && line.payload == null) return;
    if (!rows.has(key)) rows.set(key, { key, first: line, steps: [], skipped: 0 });
    const row = rows.get(key);
    if (row.steps.push(line) > MOST_STEPS) row.skipped += row.steps.splice(1, 1).length;
    if (rows.size > MOST_ROWS) rows.delete(rows.keys().next().value);
  }

  function take(line) {
    if (line.event === "started") isStarted = true;
    else if (line.event === "ended") problem = `The trace has ended: ${line.reason}.`;
    else if (line.event === "lost") lost += line.count;
    else add(line);
    redrawing ??= setTimeout(() => {
      redrawing = null;
      redraw();
    }, REDRAW_MS);
  }

  function hangUp() {
    running?.abort();
    [running, isStarted] = [null, false];
  }

  function stop() {
    wanted = null;
    hangUp();
  }

  function start(filters) {
    rows.clear();
    [wanted, problem, lost] = [filters, "", 0];
    return listen();
  }

  async function listen() {
    hangUp();
    if (!wanted || live.paused) return;
    requests++;
    const own = (running = new AbortController());
    try {
      await follow(path`trace/${vhost}`, wanted, own.signal, take);
    } catch (error) {
      if (running === own) problem = error.message;
    }
    if (running === own) stop();
    redraw();
  }

  function submit(event) {
    event.preventDefault();
    const { vhost: chosen, ...filters } = Object.fromEntries(new FormData(event.target));
    vhost = chosen;
    // Under a new address the form is drawn anew, from `given`.
    Object.assign(given, filters);
    history.replaceState(null, "", href("trace", vhost));
    writeQuery(filters);
    start(filters);
  }

  function form() {
    const allowed = session.vhosts.filter((name) => permissionIn(name));
    const field = (label, name, placeholder) =>
      input(label, name, { value: given[name], placeholder });
    return h(
      "form.tracer",
      { onsubmit: submit },
      h(
        ".tracer-fields",
        choice("Virtual host", "vhost", allowed, vhost ?? session.vhost),
        field("Exchange", "exchange", "Any"),
        field("Routing key", "routing_key", "Any; * and # work"),
        field("Queue", "queue", "Any"),
        field("Message id", "message_id", "Any"),
        h(
          ".actions",
          wanted && button("Stop", stop, { symbol: "pause" }),
          button("Follow", null, { type: "submit", tone: "primary", symbol: "play" }),
        ),
      ),
    );
  }

  function body() {
    if (!rows.size) {
      return isStarted
        ? empty("Waiting for messages", "Each one appears here as it moves.")
        : empty("Nothing is being followed", "Choose what to follow, or leave the filters empty.");
    }
    const columns = [
      { label: "When", minor: true, cell: ({ first }) => clockTime(first.at) },
      { label: "Message", cell: (row) => summary(vhost, row) },
      { label: "Fate", cell: (row) => fate(vhost, row) },
    ];
    return h(".trace-rows", table(columns, [...rows.values()].reverse(), { key: (row) => row.key }));
  }

  function render() {
    const about = `What becomes of each message, as it happens. Nothing is taken from any queue. The latest ${MOST_ROWS} are shown.`;
    return [
      heading("Trace", { about }),
      problem && notice("bad", problem),
      wanted && live.paused && notice("info", "Updates are paused, so nothing is being traced."),
      lost > 0 &&
        notice("warn", `${plural(lost, "line")} came too fast to show. A narrower filter helps.`),
      h(".card", form(), body()),
    ];
  }

  function opened() {
    const filters = Object.fromEntries(FILTERS.map((name) => [name, given[name]]));
    if (vhost && FILTERS.some((name) => given[name])) start(filters);
  }

  const events = { opened, closed: stop, pausedOrResumed: listen };
  return { title: "Trace", queryNamesObjects: true, render, ...events };
}
