import { path, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { inVhost, session, vhostsToConfigure } from "../core/session.js";
import { EXCHANGE_ARGUMENTS } from "../core/settings.js";
import { openForm } from "../widgets/dialog.js";
import { featureBadges } from "../widgets/features.js";
import { checkbox, input, row, select, vhostField } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { badge, badges, button, empty, exchangeLink, heading } from "../widgets/parts.js";
import { absencesIn } from "../widgets/references.js";
import { warnings } from "../widgets/review.js";
import { list, rateColumn, vhostColumn } from "../widgets/table.js";
import { noPermissionNotice, unlistedNotice } from "../widgets/unlisted.js";

export const EXCHANGE_TYPES = {
  direct: "Routes to the bindings whose key equals the message's.",
  topic: "Routes to the bindings whose pattern matches the message's key.",
  fanout: "Routes to every binding.",
  headers: "Routes to the bindings whose arguments match the message's headers.",
  "x-delayed-message": "Holds a message for its x-delay header, then routes it.",
  "x-consistent-hash": "Routes to one binding, picked by a hash of the key.",
  "x-modulus-hash": "Routes to one binding, picked by a hash of the key. Bindings have no weights.",
  "x-random": "Routes to one binding, picked by chance.",
  "x-local-random": "Routes to one classic queue, picked by chance. Bindings have no key.",
  "x-recent-history": "Routes to every binding, and gives a new one the latest messages.",
  "x-message-deduplication":
    "Drops repeats, and routes the rest to every binding. It needs a cache size.",
};
const ONLY_FOR = {
  "x-cache-size": "x-message-deduplication",
  "x-cache-ttl": "x-message-deduplication",
  "hash-header": "x-consistent-hash",
  "hash-property": "x-consistent-hash",
};

function openAddExchange() {
  const args = pairEditor("Arguments", { known: EXCHANGE_ARGUMENTS });
  const types = Object.keys(EXCHANGE_TYPES);
  openForm({
    title: "Add an exchange",
    action: "Add exchange",
    body: ({ type, routing }) => [
      row(input("Name", "name", { required: true }), vhostField(vhostsToConfigure())),
      select("Type", "type", types, { help: EXCHANGE_TYPES[type] }),
      type === "x-delayed-message" &&
        select(
          "Then route as",
          "routing",
          types.filter((each) => each !== type),
        ),
      row(
        checkbox("Durable", "durable", { checked: true, help: "Survives a restart." }),
        checkbox("Auto-delete", "auto_delete", { help: "Goes with its last binding." }),
        checkbox("Internal", "internal", { help: "Closed to publishers." }),
      ),
      args.render((name) => !ONLY_FOR[name] || [type, routing].includes(ONLY_FOR[name])),
    ],
    review: async ({ vhost }) => warnings(await absencesIn(vhost, args.value())),
    async submit({ vhost, name, type, routing, durable, auto_delete, internal }) {
      const target = path`exchanges/${vhost}/${name}`;
      const table = { ...(routing && { "x-delayed-type": routing }), ...args.value() };
      const flags = {
        durable: Boolean(durable),
        auto_delete: Boolean(auto_delete),
        internal: Boolean(internal),
      };
      await put(target, { type, ...flags, arguments: table }, null);
      return `Exchange '${name}' added to '${vhost}'.`;
    },
  });
}

export function exchanges() {
  const held = (x) =>
    x.messages_delayed > 0 && badge(`${count(x.messages_delayed)} delayed`, "info");
  const rows = list({
    noun: "exchange",
    source: () => inVhost("exchanges"),
    whenEmpty: () =>
      empty("No exchanges to show", "Ask an administrator for permissions in a virtual host."),
    columns: () => [
      { label: "Name", sort: "name", cell: (x) => exchangeLink(x.vhost, x.name) },
      vhostColumn(),
      { label: "Type", sort: "type", cell: (x) => badge(x.type, "exchange") },
      { label: "Features", minor: true, cell: (x) => badges(held(x), featureBadges(x)) },
      rateColumn("In", "publish_in", false),
      rateColumn("Out", "publish_out"),
    ],
  });
  const add = () =>
    vhostsToConfigure().length > 0 &&
    button("Add an exchange", openAddExchange, { tone: "primary", symbol: "add" });
  return {
    title: "Exchanges",
    load: rows.load,
    render: () => [
      heading("Exchanges", { actions: add() }),
      noPermissionNotice(session.vhost),
      unlistedNotice("exchanges"),
      h(".card", rows.render()),
    ],
  };
}
