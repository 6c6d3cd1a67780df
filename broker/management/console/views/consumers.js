import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { channelName, count } from "../core/format.js";
import { inVhost } from "../core/session.js";
import { closeButton } from "../widgets/close-button.js";
import {
  badge,
  badges,
  code,
  empty,
  heading,
  muted,
  objectLink,
  queueLink,
} from "../widgets/parts.js";
import { actionColumn, countColumn, list, vhostColumn } from "../widgets/table.js";

function status(consumer) {
  const { prefetch_count: prefetch, messages_unacknowledged: held, arguments: args } = consumer;
  let state = badge("active", "good");
  if (!consumer.active) state = badge("standing by");
  else if (prefetch > 0 && held >= prefetch) state = badge("at its prefetch", "warn");
  return badges(
    state,
    !consumer.ack_required && badge("auto-ack"),
    consumer.exclusive && badge("exclusive"),
    args?.["x-priority"] != null && badge(`priority ${args["x-priority"]}`),
  );
}

/** `omit` is the column that the page around it makes needless. */
export function consumerList({ inner, omit } = {}) {
  const columns = () => [
    { label: "Queue", sort: "queue.name", cell: (c) => queueLink(c.queue.vhost, c.queue.name) },
    !inner && { ...vhostColumn((c) => c.queue.vhost), sort: "queue.vhost" },
    {
      label: "Channel",
      sort: "channel_details.name",
      cell: ({ channel_details: channel }) =>
        objectLink("channels", channel.name, channelName(channel)),
    },
    {
      label: "Tag",
      minor: true,
      sort: "consumer_tag",
      cell: (c) => h("span.clipped", { title: c.consumer_tag }, code(c.consumer_tag)),
    },
    { label: "Status", cell: status },
    countColumn("Unacked", "messages_unacknowledged", true),
    {
      label: "Prefetch",
      minor: true,
      numeric: true,
      sort: "prefetch_count",
      cell: (c) => (c.prefetch_count ? count(c.prefetch_count) : muted("no limit")),
    },
    actionColumn(({ channel_details: channel }) =>
      closeButton({ name: channel.connection_name, user: channel.user }, "Disconnect", "small"),
    ),
  ];
  return list({
    noun: "consumer",
    inner,
    key: (c) => `${c.channel_details.name} ${c.consumer_tag}`,
    text: (c) => `${c.queue.name} ${c.consumer_tag} ${channelName(c.channel_details)}`,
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
