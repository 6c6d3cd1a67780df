import { href, mapHref } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { inVhost } from "../core/session.js";
import { traceQuery } from "../map/tracer.js";
import {
  badge,
  empty,
  exchangeLink,
  heading,
  link,
  moment,
  nameCode,
  pairs,
} from "../widgets/parts.js";
import { actionColumn, list, vhostColumn } from "../widgets/table.js";

function fate({ cause, returned, kept, reason }) {
  if (kept) return badge("dead letter, kept", "warn", "Its queue keeps it until it has a route");
  if (reason === "cycle") return badge("dead letter in a cycle", "warn");
  if (cause === "dead-letter") return badge("dead letter", "warn");
  if (returned) return badge("returned", "info");
  return badge(cause === "delay" ? "dropped when due" : "dropped", "warn");
}

export function unroutable() {
  let messages;
  const rows = list({
    noun: "message",
    key: (m) => `${m.at} ${m.routing_key}`,
    text: (m) => `${m.exchange} ${m.routing_key} ${m.user}`,
    whenEmpty: () =>
      empty(
        "Nothing has gone astray",
        "When a published message matches no binding, it is listed here.",
      ),
    columns: () => [
      { label: "When", sort: "at", cell: (m) => moment(m.at) },
      vhostColumn(),
      { label: "Exchange", sort: "exchange", cell: (m) => exchangeLink(m.vhost, m.exchange) },
      { label: "Routing key", sort: "routing_key", cell: (m) => nameCode(m.routing_key) },
      { label: "Headers", minor: true, cell: (m) => pairs(m.properties.headers) },
      { label: "User", minor: true, sort: "user", cell: (m) => m.user },
      { label: "Fate", minor: true, cell: fate },
      {
        label: "Size",
        minor: true,
        numeric: true,
        sort: "payload_bytes",
        cell: (m) => bytes(m.payload_bytes),
      },
      actionColumn((m) => link(mapHref(m.vhost, traceQuery(m)), "Why?")),
    ],
  });
  const about = () =>
    h(
      "span",
      "The latest messages that reached no queue. Dead letters, delayed and linked ones can be put back from ",
      link(href("dropped"), "Dropped"),
      ".",
    );
  return {
    title: "Unroutable",
    load: async () => (messages = await get(inVhost("unroutable"))),
    render: () => [heading("Unroutable", { about: about() }), h(".card", rows.render(messages))],
  };
}
