// The form that publishes a message, and then says where it went.

import { exchangeId } from "../core/address.js";
import { path, post } from "../core/api.js";
import { clockTime, duration, exchangeName, plural } from "../core/format.js";
import { HEADERS, PROPERTIES } from "../core/settings.js";
import { STAY_OPEN, openForm } from "../widgets/dialog.js";
import { checkbox, input, row, textArea } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { muted, notice } from "../widgets/parts.js";

const NAMED_QUEUES = 5;

export function describeRoute({ queues, delay_ms: delay }) {
  const rest = queues.length - NAMED_QUEUES;
  const names =
    queues.toSorted().slice(0, NAMED_QUEUES).join(", ") +
    (rest > 0 ? ` and ${plural(rest, "other")}` : "");
  return `${names}${delay ? `, after ${duration(delay)}` : ""}`;
}

/** With `queue`, it goes straight there through the default exchange. */
export function openPublish({ vhost, exchange = "", queue, key, headers: initial, isDelayed }) {
  const headers = pairEditor("Headers", { known: HEADERS, initial, other: "Header" });
  const properties = pairEditor("Properties", { known: PROPERTIES, other: null });
  let outcome = null;

  async function submit({ routing_key = queue, payload, persistent, base64 }) {
    outcome = null;
    const target = path`exchanges/${vhost}/${exchangeId(exchange)}`;
    const table = headers.value();
    const message = {
      routing_key,
      payload,
      payload_encoding: base64 ? "base64" : "string",
      properties: {
        ...properties.value(),
        delivery_mode: persistent ? 2 : 1,
        ...(Object.keys(table).length && { headers: table }),
      },
    };
    // Asked first, because a deduplicating exchange answers otherwise once it has seen the message.
    const route = await post(`${target}/explain`, { routing_key, properties: message.properties });
    const { routed } = await post(`${target}/publish`, message);
    const when = muted(` ${clockTime(Date.now())}`);
    if (route.queues.length && (routed || route.delay_ms))
      outcome = notice("good", `Published to ${describeRoute(route)}.`, when);
    else if (routed) outcome = notice("good", "Published.", when);
    else
      outcome = notice(
        "warn",
        `Published, but no queue took it${route.reason && `: ${route.reason}`}.`,
        when,
      );
    return STAY_OPEN;
  }

  openForm({
    title: `Publish to ${queue ?? exchangeName(exchange)}`,
    action: "Publish",
    dismiss: "Done",
    body: () => [
      queue === undefined && input("Routing key", "routing_key", { class: "mono", value: key }),
      textArea("Body", "payload", { class: "mono", rows: 5 }),
      row(
        checkbox("Persistent", "persistent", { checked: true }),
        checkbox("Decode from base64", "base64"),
      ),
      headers.render((name) => name !== "x-delay" || isDelayed),
      properties.render(),
      outcome,
    ],
    submit,
  });
}
