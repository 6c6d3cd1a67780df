// Numbers, sizes and times as people read them.

import { stringify } from "./json.js";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const tenths = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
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

export function relativeTime(ms) {
  const ahead = ms - Date.now();
  if (Math.abs(ahead) < 1000) return "now";
  return ahead > 0 ? `in ${duration(ahead)}` : `${duration(-ahead)} ago`;
}

export function dateTime(ms) {
  return new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
}

/** The name that a client gave its connection, or else its address. */
export const clientName = (connection) =>
  connection.user_provided_name ?? connection.name.split(" -> ")[0];

/** For a channel, or a consumer's `channel_details`. */
export const channelName = (channel) =>
  `${clientName(channel.connection_details ?? channel)} (${channel.number})`;
