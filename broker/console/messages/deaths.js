// The `x-death` header as a story. A publisher can send one too, so nothing in it is trusted.

import { h } from "../core/dom.js";
import { dateTime, exchangeName, valueText } from "../core/format.js";
import { badge, code, queueLink } from "../widgets/parts.js";
import { dropReason } from "../widgets/traffic.js";

const REASONS = new Map([
  ["rejected", ["rejected", "Rejected by a consumer of"]],
  ["expired", ["expired", "Expired while waiting in"]],
  ["maxlen", ["overflowed", "Pushed out by the length limit of"]],
  ["delivery_limit", ["over limit", "Reached the delivery limit of"]],
]);
const LATEST_SECONDS = 8.64e12;

/** The latest first. One that cannot be told as a story stays an ordinary header. */
export function deathsOf(message) {
  const deaths = message.properties.headers?.["x-death"];
  const isDeath = (death) => typeof death?.queue === "string" && REASONS.has(death.reason);
  return Array.isArray(deaths) && deaths.every(isDeath) ? deaths : [];
}

// Comparing a table can throw, if it has a field named toString.
const isRepeated = ({ count }) => typeof count !== "object" && count > 1;
const times = (death) => isRepeated(death) && ` ×${valueText(death.count)}`;

export function deathBadge(message) {
  const { reason } = message;
  if (reason) return badge(REASONS.get(reason)?.[0] ?? reason, "bad", dropReason(reason));
  const [latest] = deathsOf(message);
  return (
    latest && badge([REASONS.get(latest.reason)[0], times(latest)], "bad", `In ${latest.queue}`)
  );
}

export function deathHistory(vhost, deaths) {
  const step = (death) => {
    const { time, exchange, "routing-keys": keys, "original-expiration": ttl } = death;
    const isDated = typeof time === "number" && Math.abs(time) < LATEST_SECONDS;
    return h(
      "li",
      h(
        "div",
        REASONS.get(death.reason)[1],
        " ",
        queueLink(vhost, death.queue),
        h("strong", [times(death)]),
      ),
      h(
        "small",
        isDated && `${isRepeated(death) ? "First on " : ""}${dateTime(time * 1000)} · `,
        `Sent to ${exchangeName(valueText(exchange ?? ""))}`,
        Array.isArray(keys) && [" as", keys.map((key) => [" ", code(valueText(key))])],
        ttl != null && ` · TTL was ${valueText(ttl)} ms`,
      ),
    );
  };
  return h("ol.history", deaths.map(step).reverse());
}
