// One message in full: its history, body, properties and headers.

import { h } from "../core/dom.js";
import { bytes, dateTime, relativeTime, valueText } from "../core/format.js";
import {
  aside,
  badge,
  badges,
  button,
  code,
  download,
  exchangeLink,
  facts,
  muted,
} from "../widgets/parts.js";
import { reportFailure } from "../widgets/toast.js";
import { dropReason } from "../widgets/traffic.js";
import { MAX_HEX_BYTES, bytesOf, formatBody, viewsOf } from "./body.js";
import { deathHistory, deathsOf } from "./deaths.js";

// A larger body is downloaded, since a browser cannot lay it out in good time.
const MAX_SHOWN_BYTES = 1 << 20;
const DEATH_HEADER = /^x-(death$|(first|last)-death-)/;

const when = (ms) => ms != null && [relativeTime(ms), aside(dateTime(ms))];
const part = (title, body, extra) => h("section", h("header", h("h3", title), extra), body);

function propertyRow([name, value]) {
  const isDate = name === "timestamp" && value < 1e11;
  const meaning =
    name === "delivery_mode"
      ? value === 2
        ? "persistent"
        : "transient"
      : isDate && dateTime(value * 1000);
  return [name, [code(valueText(value)), meaning && aside(meaning)]];
}

/** `fetchWhole()` gets the message again, with nothing cut off. */
export function messageReader(vhost, first, fetchWhole) {
  let message, views, view, formatted;

  function show(chosen) {
    view = chosen;
    formatted = formatBody(message, view);
  }

  function take(fetched) {
    message = fetched;
    views = viewsOf(message);
    show(views[0]);
  }

  async function save() {
    const whole = message.truncated ? await fetchWhole() : message;
    download(`message-${message.id}.${views[0] === "JSON" ? "json" : "bin"}`, bytesOf(whole));
  }

  function body() {
    const size = message.payload_bytes;
    if (!size) return part("Body", muted("Empty"));
    const choice = (name) =>
      h(
        "button",
        { type: "button", "aria-pressed": name === view, onclick: () => show(name) },
        name,
      );
    const isCut = message.truncated || (view === "Hex" && size > MAX_HEX_BYTES);
    const showAll = button("Show it all", () => fetchWhole().then(take, reportFailure), {
      tone: "small",
    });
    return part(
      ["Body", aside(bytes(size))],
      [
        h(
          "pre.body",
          { tabindex: 0, class: view === "Hex" && "hex", dir: view === "Text" ? "auto" : null },
          [formatted],
        ),
        isCut &&
          h(
            ".cut",
            muted("Only the start is shown."),
            message.truncated && size <= MAX_SHOWN_BYTES && showAll,
          ),
      ],
      h(
        ".actions",
        h(".segments", views.map(choice)),
        button("Download", () => save().catch(reportFailure), { tone: "small" }),
      ),
    );
  }

  function render() {
    const { headers, ...properties } = message.properties;
    const deaths = deathsOf(message);
    const ownHeaders = Object.entries(headers ?? {}).filter(
      ([name]) => !(deaths.length && DEATH_HEADER.test(name)),
    );
    const envelope = [
      ["Exchange", exchangeLink(vhost, message.exchange)],
      [
        "Routing key",
        badges(code(message.routing_key), message.redelivered && badge("redelivered", "warn")),
      ],
      ["Offset", message.offset?.toString()],
      [message.reason ? "Dropped" : "Arrived", when(message.stored_at)],
      ["Why", message.reason && dropReason(message.reason)],
      ["Goes for good", when(message.kept_until)],
      ["Expires", when(message.expires_at)],
      ["Due", when(message.due_at)],
    ];
    return h(
      "article.reader",
      { key: message.id, "aria-label": "Message" },
      facts(envelope),
      deaths.length > 0 && part("History", deathHistory(vhost, deaths)),
      body(),
      Object.keys(properties).length > 0 &&
        part("Properties", facts(Object.entries(properties).map(propertyRow))),
      ownHeaders.length > 0 &&
        part("Headers", facts(ownHeaders.map(([name, value]) => [name, code(valueText(value))]))),
    );
  }

  take(first);
  return { id: first.id, render };
}
