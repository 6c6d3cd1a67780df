// Numbers, sizes and times as people read them.

import { stringify } from "./json.js";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const NAMED = 5;
const UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];

export const count = (number) => whole.format(number ?? 0);
export const compact = (number) => short.format(number ?? 0);
export const perSecond = (rate) => `${(rate < 10 ? tenths : whole).format(rate)}/s`;
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rateOf = (object, name) => object.message_stats?.[`${name}_details`]?.rate ?? 0;
export const exchangeName = (name) => name || "(default exchange)";
export const valueText = (value) => (typeof value === "string" ? value : stringify(value));
export const clockTime = (ms) => new Date(ms).toLocaleTimeString([], { hourCycle: "h23" });

export function bytes(size = 0) {
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
  return `${(power ? tenths : whole).format(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** The two largest units: "3 h 20 min". */
export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  const index = UNITS.findIndex(([, size]) => ms >= size);
  const [[unit, size], [smallUnit, smallSize] = []] = UNITS.slice(index);
  const rest = smallUnit ? Math.floor((ms % size) / smallSize) : 0;
  return `${count(Math.floor(ms / size))} ${unit}${rest ? ` ${rest} ${smallUnit}` : ""}`;
}

/** The API gives ages in seconds. */
export const seconds = (age) => duration(age * 1000);

export function relativeTime(ms) {
  const ahead = ms - Date.now();
  if (Math.abs(ahead) < 1000) return "now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

export function dateTime(ms) {
  return new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

/** Spaces and the like at either end of a name, where nobody would see them. */
export const STRAY = /^[\s\p{Cf}]+|[\s\p{Cf}]+$/gu;
export const withStraysShown = (name) => name.replace(STRAY, (found) => "␣".repeat(found.length));

/** "a, b and 3 others". `total` is their number, if `names` are only some. */
export function someOf(names, total = names.length) {
  const shown = names.slice(0, NAMED).map(withStraysShown).join(", ");
  const rest = total - Math.min(names.length, NAMED);
  return rest > 0 ? `${shown} and ${plural(rest, "other")}` : shown;
}

/** The API writes MQTT's versions as RabbitMQ does, with dashes. */
export const protocolOf = ({ protocol }) =>
  protocol?.includes("MQTT") ? protocol.replaceAll("-", ".") : protocol;

export const peerAddress = (connection) => connection.name.split(" -> ")[0];

/** The name that a client gave its connection, or else its address. */
export const clientName = (connection) => connection.user_provided_name ?? peerAddress(connection);

/** For a channel, or a consumer's `channel_details`. */
export const channelName = (channel) =>
  `${clientName(channel.connection_details ?? channel)} (${channel.number})`;
