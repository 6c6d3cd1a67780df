// The dropped messages that are set aside: by source and reason, and those of one source.

import { nameOfExchangeId } from "../core/address.js";
import { h } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { inVhost } from "../core/session.js";
import { messageBrowser } from "../messages/browser.js";
import { droppedActions, droppedHref, droppedPath, sourceName } from "../messages/dropped.js";
import {
  aside,
  badge,
  empty,
  exchangeLink,
  heading,
  link,
  moment,
  nameText,
  queueLink,
  vhostLabel,
} from "../widgets/parts.js";
import { countColumn, list, vhostColumn } from "../widgets/table.js";
import { dropReason } from "../widgets/traffic.js";

const WHAT_COMES =
  "A dead letter, a delayed message or a link's message that arrives nowhere is kept here for a day. With keep-dropped, so is what a queue expires, rejects or purges.";

function sourceCell(row) {
  return [
    link(droppedHref(row), nameText(sourceName(row))),
    aside(row.kind),
    !row.exists && [" ", badge("deleted", "warn")],
  ];
}

export function dropped() {
  const rows = list({
    noun: "source",
    source: () => inVhost("dropped"),
    key: ({ vhost, kind, name, reason }) => JSON.stringify([vhost, kind, name, reason]),
    whenEmpty: () => empty("Nothing is set aside", WHAT_COMES),
    columns: () => [
      { label: "Left", sort: "name", cell: sourceCell },
      vhostColumn(),
      { label: "Why", sort: "reason", cell: (row) => dropReason(row.reason) },
      countColumn("Messages", "messages"),
      {
        label: "Size",
        minor: true,
        numeric: true,
        sort: "message_bytes",
        cell: (row) => bytes(row.message_bytes),
      },
      {
        label: "Latest",
        minor: true,
        sort: "last_dropped_at",
        cell: (row) => moment(row.last_dropped_at),
      },
    ],
  });
  const about = "Messages that were dropped, and can still be put back.";
  return {
    title: "Dropped",
    load: rows.load,
    render: () => [heading("Dropped", { about }), h(".card", rows.render())],
  };
}

export function droppedBrowser(source) {
  return messageBrowser({
    vhost: source.vhost,
    source: () => droppedPath(source),
    actions: (pick) => droppedActions(source, pick),
    whenEmpty: () => empty("Nothing is set aside", WHAT_COMES),
  });
}

export function droppedFrom(vhost, kind, id) {
  const source = { vhost, kind, name: kind === "exchange" ? nameOfExchangeId(id) : id };
  const browser = droppedBrowser(source);
  const linkTo = { queue: queueLink, exchange: exchangeLink };
  const isNamed = Object.hasOwn(linkTo, kind);
  const own = isNamed ? [`${kind} `, linkTo[kind](vhost, source.name)] : "a link";
  const about = [vhostLabel(vhost), h("span", "Dropped from ", own)];
  const title = sourceName(source);
  return {
    title,
    load: browser.load,
    render: () => [heading(title, { parent: ["dropped", "Dropped"], about }), browser.render()],
  };
}
