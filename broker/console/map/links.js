// Shovels and federation links, as the map of one virtual host needs them.

import { get } from "../core/api.js";
import { hasTag } from "../core/session.js";
import { linkHref, reasonOf, stateOf } from "../widgets/links.js";

const placeOf = (uri, vhost) => vhost ?? uri.replace(/^\w+:\/\//, "");

/** An end is `[kind, name]` if it can be drawn here. Otherwise `beyond` says where it is. */
function between(link, vhost, source, destination) {
  const here = (end) =>
    end.vhost === vhost &&
    (end.queue != null ? ["queue", end.queue] : end.exchange != null && ["exchange", end.exchange]);
  const beyond = (word, end) => end.vhost !== vhost && `${word} ${placeOf(end.uri, end.vhost)}`;
  const [state, tone] = stateOf(link);
  return {
    from: here(source),
    to: here(destination),
    beyond: beyond("from", source) || beyond("to", destination),
    state,
    tone,
    reason: reasonOf(link),
  };
}

function ofShovel(shovel, vhost) {
  const end = (side) => ({
    uri: shovel[`${side}_uri`],
    vhost: shovel[`${side}_vhost`],
    queue: shovel[`${side}_queue`] ?? (shovel[`${side}_vhost`] && shovel[`${side}_own_queue`]),
    exchange: shovel[`${side}_exchange`],
  });
  return {
    ...between(shovel, vhost, end("src"), end("dest")),
    id: JSON.stringify([shovel.vhost, shovel.name]),
    name: shovel.name,
    noun: "shovel",
    address: linkHref({ type: "shovel", name: shovel.name }),
  };
}

function ofFederation(link, vhost) {
  const { type, uri } = link;
  // Upstream, an exchange's link reads a queue of its own, which the bindings there lead to.
  const source = { uri, vhost: link.upstream_vhost, queue: link.upstream_queue };
  return {
    ...between(link, vhost, source, { vhost: link.vhost, [type]: link[type] }),
    id: link.id,
    name: link.upstream,
    noun: "federation",
    address: linkHref({ type, name: link[type] }),
  };
}

/** Those of other virtual hosts too, if they have an end in this one. */
export async function fetchLinks(vhost) {
  if (!hasTag("monitoring")) return [];
  const [shovels, federated] = await Promise.all([get("shovels"), get("federation-links")]);
  return [
    ...shovels.map((shovel) => ofShovel(shovel, vhost)),
    ...federated.map((link) => ofFederation(link, vhost)),
  ].filter(({ from, to }) => from || to);
}
