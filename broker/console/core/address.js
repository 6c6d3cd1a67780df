// The console's own addresses. Filters and the map's focus live in the query, to be shared.

export function href(...names) {
  return `#/${names.map((name) => encodeURIComponent(name.toWellFormed())).join("/")}`;
}

/** The API and RabbitMQ's links both call the nameless exchange `amq.default`. */
export const exchangeId = (name) => name || "amq.default";
export const nameOfExchangeId = (id) => (id === "amq.default" ? "" : id);

export function mapHref(vhost, query) {
  return `${href("map", vhost)}?${new URLSearchParams(query)}`;
}

/** Opened with a filter, that page starts to follow by itself. */
export function traceHref(vhost, filter) {
  return `${href("trace", vhost)}?${new URLSearchParams(filter)}`;
}

export function go(address) {
  location.hash = address;
}

export function readQuery() {
  return Object.fromEntries(new URLSearchParams(location.hash.match(/\?(.*)/)?.[1]));
}

// The query that each page last had.
const queries = new Map();

/** Changes the address without opening the page anew. */
export function writeQuery(changes) {
  const kept = Object.entries({ ...readQuery(), ...changes }).filter(([, value]) => value);
  const page = location.hash.split("?")[0] || "#/";
  queries.set(page, kept.length ? `?${new URLSearchParams(kept)}` : "");
  history.replaceState(null, "", page + queries.get(page));
}

/** The way back to a list, with the filter and the order that it was left in. */
export const listHref = (section) => href(section) + (queries.get(href(section)) ?? "");
