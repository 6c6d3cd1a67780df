import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { channelName, count } from "../core/format.js";
import { withHistory } from "../core/history.js";
import { inVhost } from "../core/session.js";
import { FLOW, rateChart } from "../widgets/chart.js";
import { closeButton } from "../widgets/close-button.js";
import {
  badge,
  badges,
  card,
  channelLink,
  connectionLink,
  empty,
  facts,
  heading,
  stateBadge,
  vhostLabel,
} from "../widgets/parts.js";
import { countColumn, list, rateColumn, vhostColumn } from "../widgets/table.js";
import { consumerList } from "./consumers.js";

const BY_LABEL = "connection_details.user_provided_name,connection_details.name,number";

const modes = (c) =>
  badges(
    stateBadge(c.state),
    c.confirm && badge("confirms"),
    c.transactional && badge("transactions"),
  );

export function channelList({ inner } = {}) {
  return list({
    noun: "channel",
    inner,
    text: (c) => `${channelName(c)} ${c.name}`,
    source: inner ? null : () => inVhost("channels"),
    whenEmpty: () =>
      empty("No channels", "Clients open channels on their connections to publish and consume."),
    columns: () => [
      { label: "Channel", sort: inner ? "number" : BY_LABEL, cell: channelLink },
      !inner && vhostColumn(),
      !inner && { label: "User", minor: true, sort: "user", cell: (c) => c.user },
      { label: "Status", cell: modes },
      countColumn("Consumers", "consumer_count", true),
      countColumn("Unacked", "messages_unacknowledged"),
      countColumn("Unconfirmed", "messages_unconfirmed", true),
      rateColumn("Published", "publish"),
      rateColumn("Delivered", "deliver_get"),
    ],
  });
}

export function channels() {
  const rows = channelList();
  return {
    title: "Channels",
    load: rows.load,
    render: () => [heading("Channels"), h(".card", rows.render())],
  };
}

export function channel(name) {
  const consumers = consumerList({ inner: true, omit: "Channel" });
  let channel;

  async function load() {
    channel = await get(path`channels/${name}`, withHistory());
  }

  function render() {
    const connection = { ...channel.connection_details, user: channel.user, vhost: channel.vhost };
    const { prefetch_count: each, global_prefetch_count: shared } = channel;
    const limits = [
      each && `${count(each)} for each consumer`,
      shared && `${count(shared)} for the whole channel`,
    ];
    const rows = [
      ["Connection", connectionLink(connection)],
      ["User", channel.user],
      ["Prefetch", limits.filter(Boolean).join(", and ") || "No limit"],
      ["Unacknowledged", count(channel.messages_unacknowledged)],
      ["Unconfirmed", channel.confirm && count(channel.messages_unconfirmed)],
      ["Uncommitted", channel.transactional && count(channel.messages_uncommitted)],
    ];
    const about = [vhostLabel(channel.vhost), modes(channel)];
    return [
      heading(channelName(channel), {
        parent: ["channels", "Channels"],
        about,
        actions: closeButton(connection, "Close its connection", { leaves: true }),
      }),
      h(".columns", rateChart(channel, FLOW), card("Details", facts(rows))),
      card("Consumers", consumers.render(channel.consumer_details)),
    ];
  }

  return { title: name, load, render };
}
