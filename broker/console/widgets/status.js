// Shows the broker's verdicts on what moves and what does not.

import { href } from "../core/address.js";
import { h } from "../core/dom.js";
import { count, plural, seconds, someOf } from "../core/format.js";
import { mixesVhosts } from "../core/session.js";
import { linkHref, stateOf } from "./links.js";
import { aside, badge, card, link, nameText, none, notice, queueLink } from "./parts.js";
import { table } from "./table.js";

const SHOWN = 5; // Of each kind.
const TONES = {
  flowing: "good",
  behind: "warn",
  no_consumers: "warn",
  retrying: "warn",
  paused: "warn",
};
const MEANINGS = {
  receiving: "Messages come in, and none has gone out lately",
  working: "A consumer holds a message, and has not held it unusually long",
  behind: "Messages go out, but the first has waited over ten seconds",
  retrying: "Messages wait for a retry, and none has been acknowledged lately",
  expiring: "Nobody reads it, and its messages wait to be dead-lettered",
};

// These statuses are shown with the age of the oldest delivery that is held.
const HOLDING = { unacknowledged: "no ack", working: "working" };
// These hints describe a healthy queue too.
const ORDINARY = ["no_consumers", "consumers_at_prefetch", "at_delivery_rate", "groups_at_limit"];

const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;

export const statusText = ({ status, unacknowledged_age: held }) =>
  status in HOLDING ? `${HOLDING[status]} for ${seconds(held)}` : status.replaceAll("_", " ");

export function queueStatus(queue) {
  const { status, stuck_because: cause } = queue;
  const meaning = cause ? sentence(cause) : MEANINGS[status];
  return badge(statusText(queue), TONES[status] ?? (cause && "bad"), meaning);
}

export const hintsOf = ({ hints, stuck_because: cause }) =>
  hints.map(({ kind, text }) => notice(ORDINARY.includes(kind) && !cause ? "info" : "warn", text));

/** How long the first ready message has waited. */
export const headAge = ({ head_message_age: age }) => (age == null ? none() : seconds(age));

const kindAside = (kind, { vhost }) => aside(mixesVhosts() ? `${kind} in ${vhost}` : kind);
const stuckQueuesHref = () => `${href("queues")}?sort=stuck_because&reverse=true`;

function linkRow(each) {
  const { type, name, upstream, reason } = each;
  const kind = type === "shovel" ? type : `federated from ${upstream}`;
  const what = [link(linkHref(each), nameText(name)), kindAside(kind, each)];
  return { ...each, what, state: badge(...stateOf(each)), why: reason };
}

function queueRow(each) {
  const what = [queueLink(each.vhost, each.name), kindAside("queue", each)];
  return { ...each, what, state: queueStatus(each), why: sentence(each.stuck_because) };
}

/** Many queues are meant to have no consumer, so they share one row. */
function unreadRow(some, total) {
  const why = `Messages wait in ${someOf(some.map(({ name }) => name), total)}.`;
  return { what: link(stuckQueuesHref(), plural(total, "queue")), state: queueStatus(some[0]), why };
}

function stuckCard(links, queues) {
  // The API lists those with no consumer last.
  const unread = queues.items.filter(({ status }) => status === "no_consumers");
  const others = queues.items.filter((each) => !unread.includes(each));
  const rows = [
    ...links.items.slice(0, SHOWN).map(linkRow),
    ...others.slice(0, SHOWN).map(queueRow),
    ...(unread.length > 1 ? [unreadRow(unread, queues.count - others.length)] : unread.map(queueRow)),
  ];
  const why = (row) => h("span.wrapping", row.why);
  const columns = [
    { label: "What", cell: (row) => row.what },
    { label: "Status", cell: (row) => row.state },
    { label: "Why", cell: why, folds: why },
  ];
  const key = ({ vhost, type, name, id }) => JSON.stringify([vhost, type, name, id]);
  const more = [
    links.count > SHOWN &&
      link(linkHref({ ...links.items[SHOWN], name: "" }), `${count(links.count)} links in all`),
    others.length > SHOWN && link(stuckQueuesHref(), `${count(queues.count)} queues in all`),
  ];
  return rows.length > 0 && card("Not moving", table(columns, rows, { key }), more);
}

/** For the API's `stuck`. */
export function stuckThings({ cluster, links, queues }) {
  const alone = h("strong", "If the leader fails, nothing takes over. ");
  return [cluster && notice("bad", alone, sentence(cluster)), queues && stuckCard(links, queues)];
}
