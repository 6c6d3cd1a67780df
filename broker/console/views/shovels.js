import { get, path, put, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { withStraysShown } from "../core/format.js";
import { hasTag, inVhost, mayList, session } from "../core/session.js";
import { SHOVEL_KEYS } from "../core/settings.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { checkbox, input, row, select, vhostField } from "../widgets/fields.js";
import {
  URI_HELP,
  linkEnd,
  mayDefineLinks,
  restartButton,
  stateColumn,
  withoutSecrets,
} from "../widgets/links.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { button, empty, heading, nameText } from "../widgets/parts.js";
import { actionColumn, countColumn, list, vhostColumn } from "../widgets/table.js";

const KINDS = [
  ["queue", "Queue"],
  ["exchange", "Exchange"],
];
const KEY_HELP = {
  src: "The binding key that chooses the messages.",
  dest: "If empty, each message keeps its own.",
};

function endFields(side, title, values) {
  const isExchange = values[`${side}-kind`] === "exchange";
  return [
    input(`${title} URI`, `${side}-uri`, {
      class: "mono",
      placeholder: "This virtual host",
      help: side === "src" && URI_HELP,
    }),
    row(
      select(`${title} kind`, `${side}-kind`, KINDS),
      input(`${title} name`, `${side}-name`, { required: true }),
    ),
    isExchange && input(`${title} key`, `${side}-key`, { help: KEY_HELP[side] }),
  ];
}

function endValue(side, values) {
  const [uri, kind, name, key] = ["uri", "kind", "name", "key"].map((n) => values[`${side}-${n}`]);
  return {
    [`${side}-uri`]: uri.trim() || `amqp:///${encodeURIComponent(values.vhost)}`,
    [`${side}-${kind}`]: name,
    ...(key && { [`${side}-exchange-key`]: key }),
  };
}

function openAddShovel() {
  const more = pairEditor("Settings", { known: SHOVEL_KEYS });
  openForm({
    title: "Add a shovel",
    action: "Add shovel",
    body: (values) => [
      row(input("Name", "name", { required: true }), vhostField(session.vhosts.filter(mayList))),
      endFields("src", "Source", values),
      endFields("dest", "Destination", values),
      values["src-kind"] !== "exchange" &&
        checkbox("Only what waits now", "once", { help: "Then the shovel deletes itself." }),
      more.render(),
    ],
    async submit(values) {
      const { vhost, name, once } = values;
      const value = {
        ...endValue("src", values),
        ...endValue("dest", values),
        ...(once && { "src-delete-after": "queue-length" }),
        ...more.value(),
      };
      await put(path`parameters/shovel/${vhost}/${name}`, { value }, null);
      return `Shovel '${name}' added to '${vhost}'.`;
    },
  });
}

/** A shovel reads an exchange through a queue of its own, which only its status names. */
function restOf({ src_queue: queue, src_own_queue: own }) {
  if (queue != null) return "What it has not moved stays in its source queue.";
  const named = own ? ` '${own}'` : "";
  const fate = "which is deleted only if it is empty";
  return `What it has not moved stays in its own queue${named}, ${fate}.`;
}

function destroy(shovel) {
  const { vhost, name } = shovel;
  confirmAction({
    title: `Delete ${withStraysShown(name)}?`,
    vhost,
    text: restOf(shovel),
    action: "Delete shovel",
    async submit() {
      await remove(path`shovels/vhost/${vhost}/${name}`);
      return `Shovel '${name}' deleted.`;
    },
  });
}

function endColumn(label, side) {
  const cell = (shovel) => {
    const [uri, vhost, queue, exchange, key] = "uri vhost queue exchange exchange_key"
      .split(" ")
      .map((field) => shovel[`${side}_${field}`]);
    return linkEnd({ uri, vhost, queue, exchange, key }, shovel.vhost);
  };
  return { label, cell, folds: (shovel) => [`${label} `, cell(shovel)] };
}

/** A policymaker who is no monitor may read a shovel's parameter, but not its status. */
function asStatus({ vhost, name, value }) {
  const field = ([key, given]) => [
    key.replaceAll("-", "_"),
    key.endsWith("-uri") ? withoutSecrets(given) : given,
  ];
  return { ...Object.fromEntries(Object.entries(value).map(field)), vhost, name };
}

export function shovels() {
  const monitors = hasTag("monitoring");
  const actions = (shovel) => [
    restartButton(
      () => path`shovels/vhost/${shovel.vhost}/${shovel.name}/restart`,
      `Shovel '${shovel.name}' restarted.`,
    ),
    hasTag("policymaker") && button("Delete", () => destroy(shovel), { tone: "small risky" }),
  ];
  const advice = "Add one to move messages to another queue, virtual host or broker.";
  const rows = list({
    noun: "shovel",
    source: monitors && (() => inVhost("shovels")),
    whenEmpty: () => empty("No shovels", advice),
    columns: () => [
      { label: "Name", sort: "name", cell: ({ name }) => nameText(name) },
      vhostColumn(),
      endColumn("From", "src"),
      endColumn("To", "dest"),
      monitors && stateColumn("reason"),
      monitors && countColumn("Moved", "forwarded", true),
      monitors && countColumn("Pending", "pending", true),
      actionColumn(actions),
    ],
  });
  let defined;
  const loadDefined = async () => (defined = await get(inVhost("parameters/shovel")));
  const add = () =>
    mayDefineLinks() && button("Add a shovel", openAddShovel, { tone: "primary", symbol: "add" });
  const about = "Each moves messages from a queue or an exchange to another, here or elsewhere.";
  return {
    title: "Shovels",
    load: monitors ? rows.load : loadDefined,
    render: () => [
      heading("Shovels", { about, actions: add() }),
      h(".card", rows.render(defined?.map(asStatus))),
    ],
  };
}
