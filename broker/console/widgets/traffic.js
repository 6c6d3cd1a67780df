// Where the messages of a queue or an exchange came from, and which of them were lost.

import { channelName, count } from "../core/format.js";
import { card, channelLink, empty, exchangeLink, number, rate } from "./parts.js";
import { list, table } from "./table.js";

const REASONS = new Map([
  ["rejected", "Rejected by a consumer"],
  ["expired", "Expired"],
  ["maxlen", "Over the length limit"],
  ["delivery_limit", "Over the delivery limit"],
  ["refused", "Refused by a full queue"],
  ["duplicate", "Duplicate"],
  ["unroutable", "Reached no queue"],
  ["cycle", "Dead-lettered in a circle"],
  ["purged", "Purged or discarded by hand"],
  ["deleted", "Deleted with a queue or an exchange"],
]);

export const dropReason = (reason) => REASONS.get(reason) ?? reason;

/** For anything that has `dropped`, and perhaps `dead_lettered`. */
export function lossCard({ dropped, dead_lettered: dead }) {
  const reasons = Object.keys({ ...dropped, ...dead });
  const columns = [
    { label: "Why", cell: dropReason },
    { label: "Dropped", numeric: true, cell: (reason) => number(dropped[reason]) },
    dead && { label: "Dead-lettered", numeric: true, cell: (reason) => number(dead[reason]) },
  ];
  return card(
    "Dropped messages",
    reasons.length
      ? table(columns, reasons, { key: (reason) => reason })
      : empty("Nothing dropped", "These are counted from the broker's start."),
  );
}

/** The rows are open channels. One with no channel stands for all others through an exchange. */
export function publisherList({ omit } = {}) {
  const who = ({ channel_details: channel }) =>
    channel ? channelLink(channel) : "Closed channels, the API and the broker";
  const columns = [
    { label: "From", cell: who },
    { label: "User", minor: true, cell: (p) => p.channel_details?.user },
    { label: "Through", cell: ({ exchange }) => exchangeLink(exchange.vhost, exchange.name) },
    {
      label: "Messages",
      numeric: true,
      sort: "stats.publish",
      cell: (p) => count(p.stats.publish),
    },
    { label: "Rate", numeric: true, minor: true, cell: (p) => rate(p.stats.publish_details.rate) },
  ];
  return list({
    noun: "publisher",
    inner: true,
    key: (p) => JSON.stringify([p.channel_details?.name, p.exchange.name]),
    text: ({ channel_details: channel, exchange }) =>
      `${channel ? `${channelName(channel)} ${channel.name} ${channel.user}` : ""} ${exchange.name}`,
    whenEmpty: () => empty("No publishers", "A channel shows up here with its first message."),
    columns: () => columns.filter(({ label }) => label !== omit),
  });
}

/** A queue's open publishers, and what else has come through each exchange. */
export function publishersOf({ publisher_details: channels, incoming }) {
  const others = incoming.map(({ exchange, stats }) => {
    const known = channels.filter((each) => each.exchange.name === exchange.name);
    const rest = (read) => known.reduce((left, each) => left - read(each.stats), read(stats));
    const perSecond = Math.round(rest((each) => each.publish_details.rate) * 10) / 10;
    const publish_details = { rate: Math.max(perSecond, 0) };
    return { exchange, stats: { publish: rest((each) => each.publish), publish_details } };
  });
  return [...channels, ...others.filter(({ stats }) => stats.publish > 0)];
}
