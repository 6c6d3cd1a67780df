// The bindings of a queue or an exchange, with bind and unbind.

import { path, post, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { withStraysShown } from "../core/format.js";
import { may } from "../core/session.js";
import { BINDING_ARGUMENTS } from "../core/settings.js";
import { confirmAction, openForm } from "./dialog.js";
import { input, namePicker, row, select } from "./fields.js";
import { pairEditor } from "./pair-editor.js";
import { badge, button, empty, exchangeLink, muted, nameCode, pairs, queueLink } from "./parts.js";
import { actionColumn, list } from "./table.js";

const KEY_HELP = {
  topic: "Words joined by dots. * stands for one word, and # for any number of them.",
  fanout: "A fanout exchange ignores the key.",
  headers: "A headers exchange ignores the key, and matches the arguments below.",
  "x-consistent-hash": "This destination's weight, such as 1.",
};

function between({ vhost, source, destination_type, destination }) {
  return path`bindings/${vhost}/e/${source}/${destination_type[0]}/${destination}`;
}

/** `given` has the vhost and one end; the form asks for the other. `type` is the source's. */
export function openBind(given, type) {
  const args = pairEditor("Arguments", { known: BINDING_ARGUMENTS });
  const picker = namePicker();
  const names = (kind) => path`${`${kind}s`}/${given.vhost}`;
  openForm({
    title: given.source ? `Bind from ${withStraysShown(given.source)}` : `Bind to ${withStraysShown(given.destination)}`,
    vhost: given.vhost,
    action: "Bind",
    body: ({ destination_type: kind = "queue" }) => [
      given.source
        ? row(
            picker("Destination", "destination", names(kind)),
            select("Kind", "destination_type", [
              ["queue", "Queue"],
              ["exchange", "Exchange"],
            ]),
          )
        : picker("From exchange", "source", names("exchange")),
      input("Routing key", "routing_key", { help: KEY_HELP[type] }),
      args.render(() => !type || type === "headers"),
    ],
    async submit({ routing_key, ...ends }) {
      await post(between({ ...given, ...ends }), { routing_key, arguments: args.value() });
      return "Binding added.";
    },
  });
}

function unbind(binding) {
  const { vhost, source, destination, routing_key: key } = binding;
  confirmAction({
    title: "Remove this binding?",
    vhost,
    text: `'${source}' will stop routing to '${destination}'${key ? ` by the key '${key}'` : ""}.`,
    action: "Unbind",
    async submit() {
      await remove(between(binding) + path`/${binding.properties_key}`);
      return "Binding removed.";
    },
  });
}

function destinationCell({ vhost, destination, destination_type: kind }) {
  if (kind === "queue") return queueLink(vhost, destination);
  return [exchangeLink(vhost, destination), " ", badge("exchange", "exchange")];
}

function unbindCell(binding) {
  const { vhost, source, destination } = binding;
  if (!source) return muted("built in");
  if (binding.destination_exclusive) return muted("exclusive");
  const allowed = may("read", vhost, source) && may("write", vhost, destination);
  return allowed && button("Unbind", () => unbind(binding), { tone: "small" });
}

/** `end` is the one to show: "source" or "destination". */
export function bindingList(end, advice) {
  const endCell = end === "source" ? (b) => exchangeLink(b.vhost, b.source) : destinationCell;
  const keyCell = (binding) => {
    const hasArguments = Object.keys(binding.arguments).length > 0;
    const key = (binding.routing_key || !hasArguments) && nameCode(binding.routing_key);
    return h("span.badges", key, hasArguments && pairs(binding.arguments));
  };
  return list({
    noun: "binding",
    inner: true,
    id: end,
    key: (b) => JSON.stringify([b[end], b.destination_type, b.properties_key]),
    text: (binding) => `${binding[end]} ${binding.routing_key}`,
    whenEmpty: () => empty("No bindings", advice),
    columns: () => [
      { label: end === "source" ? "From" : "To", cell: endCell, sort: end },
      { label: "Key and arguments", cell: keyCell, sort: "routing_key" },
      actionColumn(unbindCell),
    ],
  });
}
