import { href } from "../core/address.js";
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { channelName, count } from "../core/format.js";
import { record } from "../core/history.js";
import { inVhost } from "../core/session.js";
import { FLOW, rateChart } from "../widgets/chart.js";
import { closeButton } from "../widgets/close-button.js";
import {
  badge,
  badges,
  card,
  empty,
  facts,
  heading,
  objectLink,
  stateBadge,
  vhostLabel,
} from "../widgets/parts.js";
import { countColumn, list, rateColumn, vhostColumn } from "../widgets/table.js";
import { consumerList } from "./consumers.js";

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
    source: inner ? null : () => inVhost("channels"),
    whenEmpty: () =>
      empty("No channels", "Clients open channels on their connections to publish and consume."),
    columns: () => [
      {
        label: "Channel",
        sort: "name",
        cell: (c) => objectLink("channels", c.name, channelName(c)),
      },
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
  const address = href("channels", name);
  const consumers = consumerList({ inner: true, omit: "Channel" });
  let channel;

  async function load() {
    channel = await get(path`channels/${name}`);
    record(address, channel);
  }

  function render() {
    const connection = { name: channel.connection_details.name, user: channel.user };
    const rows = [
      ["Connection", objectLink("connections", connection.name)],
      ["User", channel.user],
      ["Prefetch", channel.prefetch_count ? count(channel.prefetch_count) : "No limit"],
      ["Unacknowledged", count(channel.messages_unacknowledged)],
      ["Unconfirmed", channel.confirm && count(channel.messages_unconfirmed)],
      ["Uncommitted", channel.transactional && count(channel.messages_uncommitted)],
    ];
    const about = [vhostLabel(channel.vhost), modes(channel)];
    return [
      heading(channelName(channel), {
        parent: ["channels", "Channels"],
        about,
        actions: closeButton(connection, "Close its connection"),
      }),
      h(".columns", rateChart(address, FLOW), card("Details", facts(rows))),
      card("Consumers", consumers.render(channel.consumer_details)),
    ];
  }

  return { title: name, load, render };
}
