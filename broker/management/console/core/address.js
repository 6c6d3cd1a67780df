// The console's own addresses. Filters and the map's focus live in the query, to be shared.

export function href(...names) {
  return `#/${names.map((name) => encodeURIComponent(name.toWellFormed())).join("/")}`;
}

/** The API and RabbitMQ's links both call the nameless exchange `amq.default`. */
export const exchangeId = (name) => name || "amq.default";

export function mapHref(vhost, query) {
  return `${href("map", vhost)}?${new URLSearchParams(query)}`;
}

export function go(address) {
  location.hash = address;
}

export function readQuery() {
  return Object.fromEntries(new URLSearchParams(location.hash.match(/\?(.*)/)?.[1]));
}

/** Changes the address without opening the page anew. */
export function writeQuery(changes) {
  const kept = Object.entries({ ...readQuery(), ...changes }).filter(([, value]) => value);
  const query = kept.length ? `?${new URLSearchParams(kept)}` : "";
  history.replaceState(null, "", (location.hash.split("?")[0] || "#/") + query);
}
