// What the pages of shovels and of federation share.

import { remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { refresh } from "../core/live.js";
import { hasTag, mayList, session } from "../core/session.js";
import { badge, button, exchangeLink, nameCode, queueLink } from "./parts.js";
import { reportFailure, toast } from "./toast.js";

const STATES = {
  running: ["running", "good"],
  starting: ["starting", "warn"],
  blocked: ["blocked", "bad"],
  terminated: ["down", "bad"],
  error: ["down", "bad"],
};

export const URI_HELP = "amqp[s]://user:password@host:port/vhost, or amqp:///vhost for this broker.";

export const mayDefineLinks = () => hasTag("policymaker") && session.vhosts.some(mayList);

/** A parameter has a URI or a list of them, with passwords before the host and in the query. */
export function withoutSecrets(uris) {
  const cut = (uri) => uri.replace(/\/\/.*@/s, "//").replace(/\?.*/s, "");
  return [uris].flat().map(cut).join(", ");
}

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

/** It asks first only if there is a `warning`, since a restart usually loses nothing. */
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
