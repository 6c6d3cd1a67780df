// The keys of a queue that has groups: which are deep or old, and what holds each up.

import { href, readQuery, writeQuery } from "../core/address.js";
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, duration, plural } from "../core/format.js";
import { refresh } from "../core/live.js";
import {
  badge,
  channelLink,
  code,
  empty,
  link,
  moment,
  muted,
  nameCode,
  none,
  notice,
  number,
  searchBox,
} from "../widgets/parts.js";
import { table } from "../widgets/table.js";

const SHOWN = 50;
const ORDERS = { depth: "Deepest", age: "Oldest" };

export function groupList(vhost, name) {
  const { key = "", sort } = readQuery();
  const asked = { key, sort: Object.hasOwn(ORDERS, sort) ? sort : "depth" };
  let found;

  function change(changes) {
    writeQuery(Object.assign(asked, changes));
    return refresh();
  }

  const search = (tab, text) =>
    `${href("queues", vhost, name, tab)}?${new URLSearchParams({ search: text ?? "" })}`;

  function holder(group, { state, due_at, failures, consumer_tag: tag, channel_details: channel }) {
    if (state === "retrying") {
      const when = due_at != null && [" ", moment(due_at), `, after ${plural(failures, "failure")}`];
      return h("div", link(search("retries", group.key), "A retry"), when);
    }
    const who = tag ? ["Consumer ", code(tag)] : "A basic.get";
    return h("div.link-end", who, channel && [" on ", channelLink(channel)]);
  }

  function out(group) {
    const rest = group.messages_out - group.out.length;
    const holders = group.out.map((each) => holder(group, each));
    return [holders, rest > 0 && muted(`And ${count(rest)} more`), !group.messages_out && none()];
  }

  const keyCell = ({ key, at_limit, messages_ready: ready }) => [
    key == null ? muted("(no key)") : link(search("messages", key), nameCode(key)),
    at_limit && ready > 0 && [" ", badge("held up", "warn", "As many are out as the key may have")],
  ];
  const waited = ({ ready_since: at }) => (at ? duration(Math.max(Date.now() - at, 0)) : none());
  const columns = [
    { label: "Key", cell: keyCell },
    { label: "Ready", numeric: true, cell: (group) => number(group.messages_ready) },
    { label: "Next has waited", numeric: true, cell: waited },
    { label: "Out with", cell: out, folds: out },
  ];
  const order = ([sort, label]) =>
    h(
      "button",
      { type: "button", "aria-pressed": sort === asked.sort, onclick: () => change({ sort }) },
      label,
    );

  const render = () =>
    h(
      ".card",
      h(
        ".toolbar",
        searchBox("Find a whole key", asked.key, (key) => change({ key })),
        h("span.tally", `${count(found.items.length)} of ${plural(found.total, "key")}`),
        h(".segments", Object.entries(ORDERS).map(order)),
      ),
      found.sorting && notice("info", "The backlog is still being sorted into its groups."),
      found.items.length
        ? table(columns, found.items, { key: (group) => JSON.stringify(group.key) })
        : empty(asked.key ? "No message has this key" : "No key has messages"),
    );

  async function load() {
    found = await get(path`queues/${vhost}/${name}/groups`, { ...asked, count: SHOWN });
  }

  return { load, render };
}
