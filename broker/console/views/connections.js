import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import {
  bytes,
  clientName,
  count,
  dateTime,
  peerAddress,
  protocolOf,
  valueText,
} from "../core/format.js";
import { inVhost } from "../core/session.js";
import { closeButton } from "../widgets/close-button.js";
import {
  aside,
  badge,
  badges,
  card,
  connectionLink,
  empty,
  facts,
  heading,
  moment,
  none,
  stateBadge,
  vhostLabel,
} from "../widgets/parts.js";
import { actionColumn, countColumn, list, vhostColumn } from "../widgets/table.js";
import { channelList } from "./channels.js";
import { consumerList } from "./consumers.js";
import { clientLink } from "./mqtt.js";

const isAmqp = ({ protocol }) => protocol.startsWith("AMQP");

const status = (c) =>
  badges(
    stateBadge(c.state),
    !isAmqp(c) && badge(protocolOf(c), "queue"),
    c.ssl && badge("TLS", "info"),
    c.uses_old_password && badge("Old password", "warn"),
  );

const BACKENDS = { internal: "Built-in users", ldap: "LDAP", http: "HTTP", oauth2: "OAuth 2" };
const user = (c) => [c.user, c.auth_backend !== "internal" && aside(BACKENDS[c.auth_backend])];

function library({ client_properties: { product, version } = {} }) {
  return product ? [valueText(product), version && aside(valueText(version))] : none();
}

function trafficColumn(label, field) {
  const cell = ({ [field]: details }) => (details?.rate ? `${bytes(details.rate)}/s` : none());
  return { label, cell, minor: true, numeric: true, sort: `${field}.rate` };
}

export function connections() {
  let found;
  const rows = list({
    noun: "connection",
    // Filtered here, because the broker's filter does not look at the names that clients give.
    text: (c) => `${c.name} ${clientName(c)} ${c.user} ${protocolOf(c)}`,
    whenEmpty: () =>
      empty("No connections", "Point a client at this broker, and it shows up here."),
    columns: () => [
      { label: "Name", sort: "label", cell: connectionLink },
      vhostColumn(),
      { label: "User", sort: "user", cell: user },
      { label: "Client", minor: true, cell: library },
      { label: "Status", sort: "state", cell: status },
      countColumn("Channels", "channels", true),
      trafficColumn("From client", "recv_oct_details"),
      trafficColumn("To client", "send_oct_details"),
      {
        label: "Opened",
        minor: true,
        numeric: true,
        sort: "connected_at",
        cell: (c) => moment(c.connected_at),
      },
      actionColumn((c) => closeButton(c, "Close", { size: "small" })),
    ],
  });
  return {
    title: "Connections",
    load: async () =>
      (found = (await get(inVhost("connections"))).map((c) => ({ ...c, label: clientName(c) }))),
    render: () => [heading("Connections"), h(".card", rows.render(found))],
  };
}

export function connection(name) {
  const channelRows = channelList({ inner: true });
  const subscriptionRows = consumerList({ inner: true, omit: "Channel" });
  let connection, channels, subscriptions;

  async function load() {
    const target = path`connections/${name}`;
    [connection, channels] = await Promise.all([get(target), get(`${target}/channels`)]);
    // STOMP has no channels. The broker gives each connection one, which holds its subscriptions.
    const own = connection.protocol.includes("STOMP") && channels[0];
    subscriptions = own && (await get(path`channels/${own.name}`)).consumer_details;
  }

  function render() {
    const traffic = (field) => [
      bytes(connection[field]),
      aside(`${bytes(connection[`${field}_details`]?.rate)}/s`),
    ];
    const { vhost, protocol, client_properties: { client_id } = {} } = connection;
    const rows = [
      ["Address", name],
      ["Protocol", protocolOf(connection)],
      ["MQTT client", protocol.includes("MQTT") && clientLink({ vhost, client_id })],
      ["User", [connection.user, aside(connection.auth_mechanism)]],
      ["Login", BACKENDS[connection.auth_backend]],
      ["Opened", dateTime(connection.connected_at)],
      ["TLS", connection.ssl && [connection.ssl_protocol, aside(connection.ssl_cipher)]],
      ["Heartbeat", connection.timeout ? `${connection.timeout} s` : "Off"],
      ["Largest frame", isAmqp(connection) && bytes(connection.frame_max)],
      ["Channel limit", isAmqp(connection) && count(connection.channel_max)],
      ["From client", traffic("recv_oct")],
      ["To client", traffic("send_oct")],
    ];
    const { capabilities, ...properties } = connection.client_properties ?? {};
    const abilities = Object.entries(capabilities ?? {}).filter(([, has]) => has === true);
    const client = [
      ...Object.entries(properties).map(([key, value]) => [key, valueText(value)]),
      [
        "capabilities",
        abilities.length ? badges(abilities.map(([ability]) => badge(ability))) : none(),
      ],
    ];
    const from = h("span", `From ${peerAddress(connection)}`);
    const about = [vhostLabel(connection.vhost), from, status(connection)];
    return [
      heading(clientName(connection), {
        parent: ["connections", "Connections"],
        about,
        actions: closeButton(connection, "Close", { leaves: true }),
      }),
      isAmqp(connection) && card("Channels", channelRows.render(channels)),
      subscriptions && card("Subscriptions", subscriptionRows.render(subscriptions)),
      h(".columns", card("Details", facts(rows)), card("Client properties", facts(client))),
    ];
  }

  return { title: name, load, render };
}
