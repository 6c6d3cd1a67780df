// MQTT's clients, connected or away, and their subscriptions.

import { go, href, listHref } from "../core/address.js";
import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, protocolOf, seconds, withStraysShown } from "../core/format.js";
import { hasTag, inVhost, session } from "../core/session.js";
import { confirmAction } from "../widgets/dialog.js";
import {
  badge,
  badges,
  button,
  card,
  empty,
  facts,
  heading,
  link,
  moment,
  nameCode,
  nameText,
  objectLink,
  queueLink,
  tabs,
  tile,
  vhostLabel,
} from "../widgets/parts.js";
import { countColumn, list, vhostColumn } from "../widgets/table.js";
import { retainedMessages } from "./retained.js";

export const clientLink = ({ vhost, client_id: id }) =>
  link(href("mqtt", vhost, id), nameText(id));
const status = ({ connected }) => (connected ? badge("connected", "good") : badge("away", "warn"));

function clientList() {
  const advice = "A client shows up here while it is connected, and while its session is kept.";
  const rows = list({
    noun: "client",
    source: () => inVhost("mqtt/clients"),
    key: (each) => JSON.stringify([each.vhost, each.client_id]),
    whenEmpty: () => empty("No MQTT clients", advice),
    columns: () => [
      { label: "Client id", sort: "client_id", cell: clientLink },
      vhostColumn(),
      { label: "User", minor: true, sort: "user", cell: (each) => each.user },
      { label: "Status", sort: "connected", cell: status },
      countColumn("Subscriptions", "subscription_count", true),
      countColumn("Ready", "messages_ready"),
      countColumn("Unacked", "messages_unacknowledged", true),
      countColumn("Dropped", "messages_dropped", true),
    ],
  });
  return { load: rows.load, render: () => h(".card", rows.render()) };
}

function subscriptionList({ inner } = {}) {
  const options = (each) =>
    badges(
      badge(`QoS ${each.qos}`),
      each.no_local && badge("no local", "", "It does not get its own messages"),
      each.retain_as_published && badge("retain as published"),
      each.identifier && badge(`id ${each.identifier}`),
    );
  return list({
    noun: "subscription",
    inner,
    source: !inner && (() => inVhost("mqtt/subscriptions")),
    text: (each) => each.filter,
    key: (each) => JSON.stringify([each.vhost, each.client_id, each.filter]),
    whenEmpty: () => empty("No subscriptions"),
    columns: () => [
      { label: "Topic filter", sort: "filter", cell: (each) => nameCode(each.filter) },
      !inner && { label: "Client id", sort: "client_id", cell: clientLink },
      !inner && vhostColumn(),
      { label: "Options", cell: options },
      { label: "Queue", minor: true, cell: (each) => queueLink(each.vhost, each.queue) },
    ],
  });
}

function allSubscriptions() {
  const rows = subscriptionList();
  return { load: rows.load, render: () => h(".card", rows.render()) };
}

const TABS = new Map([
  ["", ["Clients", clientList]],
  ["subscriptions", ["Subscriptions", allSubscriptions]],
  ["retained", ["Retained messages", retainedMessages]],
]);

export function mqtt(named) {
  const current = TABS.has(named) ? named : "";
  const shown = TABS.get(current)[1]();
  const tab = ([id, [label]]) => [id ? href("mqtt", id) : href("mqtt"), label, id === current];
  const render = () => [heading("MQTT"), tabs([...TABS].map(tab)), shown.render()];
  return { title: "MQTT", load: shown.load, render };
}

function endSession(vhost, id, target) {
  confirmAction({
    title: `End the session of ${withStraysShown(id)}?`,
    vhost,
    action: "End session",
    async review() {
      const client = await get(target());
      const messages = client.messages_ready + client.messages_unacknowledged;
      const lost = `${plural(client.subscription_count, "subscription")} and ${plural(messages, "message")}`;
      const content = h("p", `It is disconnected, and loses ${lost}. This cannot be undone.`);
      return { content, harm: { messages }, slack: 0.1 };
    },
    async submit() {
      await remove(target());
      go(listHref("mqtt"));
      return `The session of '${id}' has ended.`;
    },
  });
}

function lifetime({ session_expiry: expiry, expires_at: end }) {
  if (end) return ["Ends ", moment(end)];
  if (expiry === null) return "Kept until it is ended";
  return expiry ? `Kept for ${seconds(expiry)} after a disconnect` : "Ends with the connection";
}

export function mqttClient(vhost, id) {
  const target = () => path`mqtt/clients/${vhost}/${id}`;
  const subscriptions = subscriptionList({ inner: true });
  let client;

  function render() {
    const mayEnd = hasTag("administrator") || client.user === session.user.name;
    const end = () => endSession(vhost, id, target);
    const rows = [
      ["User", client.user],
      ["Connection", client.connection && objectLink("connections", client.connection)],
      ["Protocol", protocolOf(client)],
      ["Keep-alive", client.connected && (client.keep_alive ? seconds(client.keep_alive) : "Off")],
      ["Session", lifetime(client)],
      ["Will is sent", client.will_due_at && moment(client.will_due_at)],
      ["Queues", client.queues.length > 0 && client.queues.map((q) => h("div", queueLink(vhost, q)))],
    ];
    return [
      heading(id, {
        parent: ["mqtt", "MQTT"],
        about: [vhostLabel(vhost), status(client)],
        actions: mayEnd && button("End session", end, { tone: "risky" }),
      }),
      h(
        ".tiles",
        tile("Ready", count(client.messages_ready)),
        tile("Unacked", count(client.messages_unacknowledged)),
        tile("Dropped", count(client.messages_dropped)),
      ),
      card("Subscriptions", subscriptions.render(client.subscriptions)),
      card("Details", facts(rows)),
    ];
  }

  return { title: id, load: async () => (client = await get(target())), render };
}
