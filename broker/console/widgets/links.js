// What the pages of shovels and of federation share.

import { href } from "../core/address.js";
import { remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, someOf } from "../core/format.js";
import { refresh } from "../core/live.js";
import { hasTag, mayList, session } from "../core/session.js";
import { hasPassword } from "../core/uris.js";
import { badge, button, exchangeLink, muted, nameCode, number, queueLink } from "./parts.js";
import { reportFailure, toast } from "./toast.js";

const STATES = {
  running: ["running", "good"],
  starting: ["starting", "warn"],
  blocked: ["blocked", "bad"],
  terminated: ["down", "bad"],
  error: ["down", "bad"],
};

const URI_HELP = "amqp[s]://user:password@host:port/vhost, or amqp:///vhost for this broker.";

export const uriHelp = (stored) =>
  hasPassword(stored) ? `${URI_HELP} Leave the dots to keep the password.` : URI_HELP;

export const mayDefineLinks = () => hasTag("policymaker") && session.vhosts.some(mayList);

/** A link has the rights of whoever saved it last. */
export function newMaker(existing) {
  const maker = existing?.user;
  const changes = maker && maker !== session.user.name;
  return changes && `It has the rights of '${maker}', who made it. From now on it will have yours.`;
}

/** Under a link's name. */
export const makerOf = ({ user }) => user && h("small.reason", "by ", h("bdi", user));

/** The list must be asked for `backlog`. */
export const BACKLOG_COLUMN = {
  label: "At source",
  minor: true,
  numeric: true,
  cell: ({ backlog, pending }) => [
    backlog == null ? muted("unknown") : number(backlog),
    pending > 0 && h("small.reason", `+ ${count(pending)} taken`),
  ],
};

/** The API has RabbitMQ's words, which differ between shovels and federation. */
export const stateOf = (link) => STATES[link.state ?? link.status];
export const reasonOf = (link) => link.reason ?? link.error;

export function stateColumn(sort) {
  const why = (link) => reasonOf(link) && h("small.reason", reasonOf(link));
  return {
    label: "State",
    sort,
    cell: (link) => [badge(...stateOf(link), `Since ${link.timestamp}`), why(link)],
  };
}

/** The list in which a link is, narrowed to it. `type` is shovel, queue or exchange. */
export function linkHref({ type, name }) {
  const [section, filter] = type === "shovel" ? ["shovels", "filter"] : ["federation", "link.filter"];
  return `${href(section)}?${new URLSearchParams({ [filter]: name })}`;
}

/** `vhost` is given for an end in this broker. */
export function linkEnd({ uri, vhost, queue, exchange, key }, ownVhost) {
  const isOpen = vhost != null && mayList(vhost);
  const named = (kind, name, linked) => [`${kind} `, isOpen ? linked(vhost, name) : nameCode(name)];
  const what =
    queue != null
      ? named("queue", queue, queueLink)
      : exchange != null
        ? named("exchange", exchange, exchangeLink)
        : "each message's own exchange";
  const where = vhost == null ? uri : vhost !== ownVhost && `in ${vhost}`;
  return h("span.link-end", what, key && [", key ", nameCode(key)], where && h("small", where));
}

/** It does not ask first, since a restart loses nothing. */
export function restartButton(target, done) {
  async function restart() {
    try {
      await remove(target());
      toast(done);
    } catch (error) {
      reportFailure(error);
    }
    refresh();
  }
  return hasTag("monitoring") && button("Restart", restart, { tone: "small" });
}

/** A sentence for `warnings`, from the preview of a deletion. */
export function stoppedLinks({ links_stopped: links }) {
  if (!links?.count) return null;
  return `This stops ${plural(links.count, "link")}: ${someOf(links.names, links.count)}.`;
}
