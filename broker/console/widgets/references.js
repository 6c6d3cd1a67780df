// Finds the names in a form that name nothing. The broker takes them, since they may come later.

import { exchangeId } from "../core/address.js";
import { get, path } from "../core/api.js";
import { withStraysShown } from "../core/format.js";

const LOST = "Until there is, what is sent there is lost or kept back.";
const UNLINKED = "Nothing is federated until there is.";
// By a policy's key, which an argument has after its `x-`.
const REFERENCES = new Map([
  ["dead-letter-exchange", ["exchange", LOST]],
  ["alternate-exchange", ["exchange", LOST]],
  ["federation-upstream", ["upstream", UNLINKED]],
  ["federation-upstream-set", ["upstream set", UNLINKED]],
]);
const LISTS = {
  queue: "queues",
  exchange: "exchanges",
  upstream: "parameters/federation-upstream",
  "upstream set": "parameters/federation-upstream-set",
};

/** A sentence if there is no such thing. A user who may not look is told nothing. */
export async function absence(vhost, kind, name, consequence) {
  if (kind === "upstream set" && name === "all") return null;
  try {
    const id = kind === "exchange" ? exchangeId(name) : name;
    await get(LISTS[kind] + path`/${vhost}/${id}`, { columns: "name" });
  } catch ({ status }) {
    const subject = `${kind} '${withStraysShown(name)}' in virtual host '${vhost}'`;
    if (status === 404) return `There is no ${subject}. ${consequence}`;
  }
  return null;
}

/** Sentences, among nulls, for arguments or a policy's definition. */
export function absencesIn(vhost, settings) {
  const check = ([key, name]) => {
    const [kind, consequence] = REFERENCES.get(key.replace(/^x-/, "")) ?? [];
    return kind && typeof name === "string" ? absence(vhost, kind, name, consequence) : null;
  };
  return Promise.all(Object.entries(settings).map(check));
}
