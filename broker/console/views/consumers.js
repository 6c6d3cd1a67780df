import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { channelName, count, seconds } from "../core/format.js";
import { inVhost } from "../core/session.js";
import { closeButton } from "../widgets/close-button.js";
import {
  badge,
  badges,
  channelLink,
  code,
  empty,
  heading,
  muted,
  queueLink,
} from "../widgets/parts.js";
import { actionColumn, countColumn, list, vhostColumn } from "../widgets/table.js";

const HELD_BACK = {
  prefetch: "at its prefetch",
  global_prefetch: "at its channel's prefetch",
  socket: "not reading",
  memory: "holds too many",
};

function prefetch({ prefetch_count: own, global_prefetch_count: shared }) {
  const limits = [own && count(own), shared && `${count(shared)} per channel`];
  return limits.filter(Boolean).join(", ") || muted("no limit");
}

function disconnectButton({ channel_details: channel, queue }) {
  const connection = { ...channel, name: channel.connection_name, vhost: queue.vhost };
  return closeButton(connection, "Disconnect", { size: "small" });
}

function status(consumer) {
  const { held_back_by: limit, arguments: args } = consumer;
  let state = badge("active", "good");
  if (consumer.stuck) state = badge(`no ack for ${seconds(consumer.unacknowledged_age)}`, "bad");
  else if (!consumer.active) state = badge("standing by");
  else if (limit) state = null;
  return badges(
    state,
    consumer.active && limit && badge(HELD_BACK[limit], "warn"),
    consumer.offset != null && badge(`offset ${consumer.offset}, ${count(consumer.offset_lag)} behind`),
    !consumer.ack_required && badge("auto-ack"),
    consumer.exclusive && badge("exclusive"),
    args?.["x-priority"] != null && badge(`priority ${args["x-priority"]}`),
  );
}

const source = ({ queue, destination }) => [
  queueLink(queue.vhost, queue.name),
  destination && h("small.reason", h("bdi", destination)),
];

/** `omit` is the column that the page around it makes needless. */
export function consumerList({ inner, omit } = {}) {
  const columns = () => [
    { label: "Queue", sort: "queue.name", cell: source },
    !inner && { ...vhostColumn((c) => c.queue.vhost), sort: "queue.vhost" },
    {
      label: "Channel",
      sort: "channel_details.name",
      cell: (c) => channelLink(c.channel_details),
    },
    {
      label: "Tag",
      minor: true,
      sort: "consumer_tag",
      cell: (c) => h("span.clipped", { title: c.consumer_tag }, code(c.consumer_tag)),
    },
    { label: "Status", cell: status },
    countColumn("Unacked", "messages_unacknowledged", true),
    { label: "Prefetch", minor: true, numeric: true, sort: "prefetch_count", cell: prefetch },
    actionColumn(disconnectButton),
  ];
  return list({
    noun: "consumer",
    inner,
    key: (c) => `${c.channel_details.name} ${c.consumer_tag}`,
    text: ({ queue, consumer_tag: tag, channel_details: channel, destination = "" }) =>
      `${queue.name} ${destination} ${tag} ${channelName(channel)} ${channel.name}`,
    whenEmpty: () =>
      empty("No consumers", "A client that subscribes with basic.consume shows up here."),
    columns: () => columns().filter(({ label }) => label && label !== omit),
  });
}

export function consumers() {
  const rows = consumerList();
  let found;
  return {
    title: "Consumers",
    load: async () => (found = await get(inVhost("consumers"))),
    render: () => [heading("Consumers"), h(".card", rows.render(found))],
  };
}
