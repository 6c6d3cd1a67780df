// The form that publishes a message, and then says where it went.

import { exchangeId } from "../core/address.js";
import { path, post } from "../core/api.js";
import { clockTime, exchangeName, withStraysShown } from "../core/format.js";
import { HEADERS, PROPERTIES } from "../core/settings.js";
import { STAY_OPEN, openForm } from "../widgets/dialog.js";
import { checkbox, input, row, textArea } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { muted } from "../widgets/parts.js";
import { outcomeNotice } from "./outcomes.js";

/** With `queue`, it goes straight there. `like` is a message to start from, as the API has one. */
export function openPublish({ vhost, exchange = "", queue, like = {}, isDelayed }) {
  const { headers: initial, ...given } = like.properties ?? {};
  const types = like.property_types?.headers;
  const headers = pairEditor("Headers", { known: HEADERS, initial, types, other: "Header" });
  const properties = pairEditor("Properties", { known: PROPERTIES, initial: given, other: null });
  let outcome = null;

  async function submit({ routing_key = queue, payload, persistent, base64 }) {
    outcome = null;
    const table = headers.value();
    const route = await post(path`exchanges/${vhost}/${exchangeId(exchange)}/publish`, {
      routing_key,
      payload,
      payload_encoding: base64 ? "base64" : "string",
      properties: {
        ...properties.value(),
        delivery_mode: persistent ? 2 : 1,
        ...(Object.keys(table).length && { headers: table }),
      },
      property_types: Object.keys(table).length ? { headers: headers.types() } : {},
      report: true,
    });
    outcome = outcomeNotice(route, true, muted(` ${clockTime(Date.now())}`));
    return STAY_OPEN;
  }

  openForm({
    title: `Publish to ${withStraysShown(queue ?? exchangeName(exchange))}`,
    vhost,
    action: "Publish",
    again: "Publish again",
    dismiss: "Done",
    body: () => [
      queue === undefined &&
        input("Routing key", "routing_key", { class: "mono", value: like.routing_key }),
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
