import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { withStraysShown } from "../core/format.js";
import { hasTag, inVhost } from "../core/session.js";
import { withoutSecrets } from "../core/uris.js";
import { confirmAction } from "../widgets/dialog.js";
import {
  BACKLOG_COLUMN,
  linkEnd,
  makerOf,
  mayDefineLinks,
  restartButton,
  stateColumn,
} from "../widgets/links.js";
import { button, empty, heading, nameText, pairs } from "../widgets/parts.js";
import { actionColumn, countColumn, list, vhostColumn } from "../widgets/table.js";
import { openShovelForm, settingsOf } from "./shovel-form.js";

/** A shovel reads an exchange through a queue of its own, which only its status names. */
function restOf({ src_queue: queue, src_own_queue: own }) {
  if (queue != null) return "What it has not moved stays in its source queue.";
  const named = own ? ` '${own}'` : "";
  const fate = "which is deleted only if it is empty";
  return `What it has not moved stays in its own queue${named}, ${fate}.`;
}

function destroy(shovel, { value }) {
  const { vhost, name } = shovel;
  confirmAction({
    title: `Delete ${withStraysShown(name)}?`,
    vhost,
    text: restOf(shovel),
    action: "Delete shovel",
    async submit() {
      await remove(path`shovels/vhost/${vhost}/${name}`, { value });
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
function asStatus({ vhost, name, user, value }) {
  const field = ([key, given]) => [
    key.replaceAll("-", "_"),
    key.endsWith("-uri") ? withoutSecrets(given) : given,
  ];
  return { ...Object.fromEntries(Object.entries(value).map(field)), vhost, name, user };
}

export function shovels() {
  const monitors = hasTag("monitoring");
  let defined = [];
  const parameterOf = ({ vhost, name }) =>
    defined.find((each) => each.vhost === vhost && each.name === name);
  const actions = (shovel, parameter = parameterOf(shovel)) => [
    restartButton(
      () => path`shovels/vhost/${shovel.vhost}/${shovel.name}/restart`,
      `Shovel '${shovel.name}' restarted.`,
    ),
    parameter && [
      button("Edit", () => openShovelForm(parameter), { tone: "small" }),
      button("Delete", () => destroy(shovel, parameter), { tone: "small risky" }),
    ],
  ];
  const named = (shovel) => {
    const settings = settingsOf(parameterOf(shovel)?.value ?? {});
    const hasAny = Object.keys(settings).length > 0;
    const details = hasAny && h("details.settings", h("summary", "Settings"), pairs(settings));
    return [nameText(shovel.name), makerOf(shovel), details];
  };
  const advice = "Add one to move messages to another queue, virtual host or broker.";
  const rows = list({
    noun: "shovel",
    source: monitors && (() => inVhost("shovels")),
    query: { backlog: true },
    whenEmpty: () => empty("No shovels", advice),
    columns: () => [
      { label: "Name", sort: "name", cell: named },
      vhostColumn(),
      endColumn("From", "src"),
      endColumn("To", "dest"),
      monitors && stateColumn("reason"),
      monitors && BACKLOG_COLUMN,
      monitors && countColumn("Moved", "forwarded", true),
      actionColumn(actions),
    ],
  });
  const loadDefined = async () => (defined = await get(inVhost("parameters/shovel")));
  const add = () =>
    mayDefineLinks() &&
    button("Add a shovel", () => openShovelForm(), { tone: "primary", symbol: "add" });
  const about = "Each moves messages from a queue or an exchange to another, here or elsewhere.";
  return {
    title: "Shovels",
    load: () => Promise.all([monitors && rows.load(), hasTag("policymaker") && loadDefined()]),
    render: () => [
      heading("Shovels", { about, actions: add() }),
      h(".card", rows.render(!monitors && defined.map(asStatus))),
    ],
  };
}
