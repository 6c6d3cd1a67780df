// The arguments, properties and policy keys that forms offer by name, and which of them apply.

import { bytes, duration, valueText } from "./format.js";

const number = (label, help, show) => ({ label, help, type: "number", show });
const ms = (label, help) => number(label, `${help}, in milliseconds.`, duration);
const text = (label, help, choices) => ({ label, help, type: "text", choices });
const flag = (label, help) => ({ label, help, type: "boolean" });
const unoffered = (setting) => ({ ...setting, isUnoffered: true });

const GROUP_KEYS = "routing_key, header:NAME, correlation_id, message_id, type, app_id or user_id";

export const CHANGEABLE_ARGUMENTS = {
  "x-message-ttl": ms("Message TTL", "How long a message may wait"),
  "x-expires": ms("Auto expire", "How long the queue may go unused before it is deleted"),
  "x-max-length": number("Max length", "How many ready messages the queue holds."),
  "x-max-length-bytes": number("Max bytes", "The total size of the ready bodies.", bytes),
  "x-overflow": text("Overflow", "What happens when the queue is full.", [
    "drop-head",
    "reject-publish",
    "reject-publish-dlx",
  ]),
  "x-dead-letter-exchange": text("Dead-letter exchange", "Takes rejected and expired messages."),
  "x-dead-letter-routing-key": text("Dead-letter key", "Replaces a dead letter's routing key."),
  "x-delivery-limit": number("Delivery limit", "Redeliveries allowed, in a quorum queue."),
  "x-keep-dropped": ms("Keep dropped", "How long a dropped message can be put back"),
  "x-retry-delays": {
    ...text("Retry delays", "The wait before each retry, in milliseconds, with commas between."),
    show: duration,
  },
  "x-group-by": text("Group by", `Keeps each key's order, and lets keys take turns: ${GROUP_KEYS}.`),
  "x-group-concurrency": number("Group concurrency", "How many of a key may be out. 0 is any."),
  "x-delivery-rate": number("Delivery rate", "The most deliveries in a second."),
  // RabbitMQ's form of retries is shown where it is set, but forms offer only ours.
  "x-delayed-retry-type": unoffered(
    text("Retry type", "Which messages wait.", ["all", "failed", "returned", "disabled"]),
  ),
  "x-delayed-retry-min": unoffered(ms("Shortest retry", "The wait for each failure")),
  "x-delayed-retry-max": unoffered(ms("Longest retry", "The longest wait")),
  "x-max-age": text("Max age", "How long a stream keeps a message: a count, then Y, M, D, h, m or s."),
};

export const QUEUE_ARGUMENTS = {
  ...CHANGEABLE_ARGUMENTS,
  "x-max-priority": number("Max priority", "The highest priority, up to 255, in a classic queue."),
  "x-single-active-consumer": flag("Single active consumer", "Deliver to one consumer at a time."),
  "x-message-deduplication": flag("Deduplication", "Drop a repeated x-deduplication-header."),
};

const ONLY_FOR = { "x-max-priority": "classic", "x-delivery-limit": "quorum", "x-max-age": "stream" };

/** Whether a queue of this type takes the argument. */
export const takes = (type, name) =>
  type === "stream"
    ? ["x-max-age", "x-max-length-bytes"].includes(name)
    : (ONLY_FOR[name] ?? type) === type;

export const EXCHANGE_ARGUMENTS = {
  "alternate-exchange": text("Alternate exchange", "Takes the messages that match no binding."),
  "x-cache-size": number("Deduplication cache size", "How many ids to remember."),
  "x-cache-ttl": ms("Deduplication TTL", "How long to remember an id"),
  "hash-header": text("Hash header", "A header to hash in place of the routing key."),
  "hash-property": text("Hash property", "A property to hash in place of the routing key.", [
    "message_id",
    "correlation_id",
    "timestamp",
  ]),
};

export const BINDING_ARGUMENTS = {
  "x-match": text("Match", "How many of the other arguments must equal a header.", [
    "all",
    "any",
    "all-with-x",
    "any-with-x",
  ]),
};

export const HEADERS = {
  "x-delay": ms("Delay", "How long a delayed-message exchange holds it"),
  "x-deduplication-header": text("Deduplication id", "A repeat of this id is dropped."),
};

export const PROPERTIES = {
  content_type: text("Content type"),
  content_encoding: text("Content encoding"),
  message_id: text("Message id"),
  correlation_id: text("Correlation id"),
  reply_to: text("Reply to"),
  expiration: text("Expiration", "How long it may wait, in milliseconds."),
  priority: number("Priority"),
  timestamp: number("Timestamp", "Seconds since 1970."),
  type: text("Type"),
  app_id: text("App id"),
};

export const POLICY_KEYS = {
  ...Object.fromEntries(Object.entries(CHANGEABLE_ARGUMENTS).map(([k, v]) => [k.slice(2), v])),
  "consumer-timeout": ms("Consumer timeout", "How long a delivery may stay unacknowledged"),
  "alternate-exchange": EXCHANGE_ARGUMENTS["alternate-exchange"],
  "federation-upstream": text("Federation upstream", "The upstream to fetch messages from."),
  "federation-upstream-set": text("Federation upstream set", "The set 'all' has every upstream."),
};

const ACK_MODE = text("Ack mode", "Only on-confirm loses nothing when a broker fails.", [
  "on-confirm",
  "on-publish",
  "no-ack",
]);
const PREFETCH = number("Prefetch", "How many messages may be on their way.");
const RECONNECT_DELAY = number("Reconnect delay", "The longest wait between tries, in seconds.");

export const SHOVEL_KEYS = {
  "ack-mode": ACK_MODE,
  "src-prefetch-count": PREFETCH,
  "reconnect-delay": RECONNECT_DELAY,
  "src-predeclared": flag("Source must exist", "The shovel never declares its source queue."),
  "dest-add-forward-headers": flag("Forwarding headers", "Adds x-shovelled to each message."),
};

export const UPSTREAM_KEYS = {
  exchange: text("Exchange", "Its name at the upstream, if that is another."),
  queue: text("Queue", "Its name at the upstream, if that is another."),
  "max-hops": number("Max hops", "How many links a message may cross."),
  expires: ms("Expires", "How long the upstream keeps an exchange's messages with no link"),
  "ack-mode": ACK_MODE,
  "prefetch-count": PREFETCH,
  "reconnect-delay": RECONNECT_DELAY,
};

export const OPERATOR_POLICY_KEYS = Object.fromEntries(
  Object.entries(POLICY_KEYS).filter(
    ([key, { type }]) => type === "number" && key !== "group-concurrency",
  ),
);

/** A number, or a list of them, in the setting's own units. Nothing for other values. */
export function amountOf(setting, value) {
  const text = valueText(value).replace(/[[\]\s]/g, "");
  const isAmount = (setting?.type === "number" ? /^\d+$/ : /^\d+(,\d+)*$/).test(text);
  return isAmount && setting?.show && text.split(",").map(Number).map(setting.show).join(", ");
}

export const settingOf = (known, name) => (Object.hasOwn(known, name) ? known[name] : undefined);

/** The argument that sets the same as a policy's key. */
export const argumentFor = (key) =>
  key === "alternate-exchange" || key.startsWith("x-") ? key : `x-${key}`;

/** What applies to a queue or exchange: its own argument, unless its policy has a lower limit. */
export function effective(object, key) {
  const own = object.arguments?.[argumentFor(key)];
  const inherited = object.effective_policy_definition?.[key];
  if (key === "overflow" && object.type === "quorum") return inherited ?? own;
  return typeof inherited === "number" && inherited < own ? inherited : (own ?? inherited);
}

/** The type whose rules an exchange routes by. */
export function routesAs(exchange) {
  return exchange.type === "x-delayed-message"
    ? exchange.arguments["x-delayed-type"]
    : exchange.type;
}
