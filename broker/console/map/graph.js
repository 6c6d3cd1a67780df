// A virtual host as nodes and edges, and which of them to show.

import { rateOf, valueText } from "../core/format.js";
import { effective } from "../core/settings.js";

// A map with more queues than this shows only some.
export const ROOM = 30;
const LINKS_PER_NODE = 3;

export const nodeId = (kind, name) => `${kind}:${name}`;

export function bindingId({ source, destination_type: kind, destination }) {
  return edgeId("binding", nodeId("exchange", source), nodeId(kind, destination));
}

export const edgeId = (kind, from, to) => JSON.stringify([kind, from, to]);

export function bindingLabel({ routing_key: key, arguments: args }) {
  const { "x-match": match, ...headers } = args ?? {};
  const tests = Object.entries(headers).map(([name, value]) => `${name}=${valueText(value)}`);
  return tests.join(valueText(match ?? "").startsWith("any") ? " or " : ", ") || key;
}

/** A node that is named but does not exist has no `object`. */
export function buildGraph({ exchanges, queues, bindings, consumers, links }) {
  const nodes = new Map();
  const edges = new Map();

  function node(kind, name, object) {
    const id = nodeId(kind, name);
    if (!nodes.has(id)) nodes.set(id, { id, kind, name, object, into: [], out: [] });
    return nodes.get(id);
  }

  function connect(kind, from, to, label) {
    const id = edgeId(kind, from.id, to.id);
    if (!edges.has(id)) {
      edges.set(id, { id, kind, from, to, labels: [] });
      from.out.push(edges.get(id));
      to.into.push(edges.get(id));
    }
    if (label) edges.get(id).labels.push(label);
  }

  for (const exchange of exchanges) node("exchange", exchange.name, exchange);
  for (const queue of queues) node("queue", queue.name, queue);
  for (const binding of bindings) {
    const from = nodes.get(nodeId("exchange", binding.source));
    const to = nodes.get(nodeId(binding.destination_type, binding.destination));
    // The lists are fetched one by one, so an end may be newer than its list.
    if (binding.source && from && to) connect("binding", from, to, bindingLabel(binding));
  }
  for (const exchange of exchanges) {
    const alternate = effective(exchange, "alternate-exchange");
    if (alternate)
      connect("alternate", node("exchange", exchange.name), node("exchange", alternate));
  }
  const named = new Map();
  for (const { queue } of consumers) named.set(queue.name, (named.get(queue.name) ?? 0) + 1);
  for (const link of links) {
    const middle = Object.assign(node("link", link.id, link), { name: link.name });
    // It stands with the consumers of the queue that it reads, or else among the exchanges.
    middle.place = link.from[0] === "queue" ? "consumers" : "exchange";
    if (link.from) connect("link", node(...link.from), middle);
    if (link.to) connect("link", middle, node(...link.to));
  }
  for (const queue of queues) {
    const from = node("queue", queue.name);
    const [dead, key] = ["exchange", "routing-key"].map((part) =>
      effective(queue, `dead-letter-${part}`),
    );
    if (dead != null)
      connect("dead", from, dead === "" && key ? node("queue", key) : node("exchange", dead));
    // A link counts among its queue's consumers, though not while it has lost that queue.
    const linked = from.out.filter(({ kind }) => kind === "link").length;
    const others = Math.max(queue.consumers - linked, named.get(queue.name) ?? 0);
    if (others > 0) {
      const served = { ...queue, consumers: others, clients: new Set() };
      connect("consumer", from, node("consumers", queue.name, served));
    }
  }
  for (const { queue, channel_details: channel } of consumers) {
    const clients = nodes.get(nodeId("consumers", queue.name))?.object.clients;
    if (channel.user_provided_name) clients?.add(channel.user_provided_name);
  }
  // Every queue hangs on the default exchange. Drawing that for all of them would say nothing.
  const hangOnDefault = (queue) => connect("binding", node("exchange", ""), queue);
  for (const queue of queues.map(({ name }) => node("queue", name))) {
    if (!queue.into.some(({ kind }) => kind === "binding" || kind === "link")) hangOnDefault(queue);
  }
  return { nodes, edges, hangOnDefault };
}

/** Coarse, so that nodes do not come and go with every update. */
function activity({ kind, object }) {
  if (!object || object.tone === "bad") return Infinity;
  const rate = rateOf(object, kind === "exchange" ? "publish_in" : "publish");
  return Math.ceil(Math.log10(1 + 10 * rate + (object.messages ?? 0) + (object.consumers ?? 0)));
}

const busiest = (nodes, room) =>
  nodes.length <= room
    ? nodes
    : nodes
        .map((node) => [activity(node), node])
        .sort(([a], [b]) => b - a || 0)
        .slice(0, room)
        .map(([, node]) => node);

const isUnused = (node) =>
  node.kind === "exchange" && /^(amq\.|$)/.test(node.name) && !node.out.length && !node.into.length;

/** Breadth first, so that the nearest get the room. */
function reach(starts, next, room) {
  const found = new Set(starts);
  const limit = found.size + room;
  for (const node of found) {
    if (found.size >= limit) break;
    const fresh = [...new Set(next(node))].filter((other) => !found.has(other));
    for (const other of busiest(fresh, limit - found.size)) found.add(other);
  }
  return [...found];
}

const feeders = (node) => node.into.filter(({ kind }) => kind !== "dead").map(({ from }) => from);
const targets = (node) => node.out.filter(({ kind }) => kind !== "consumer").map(({ to }) => to);

/**
 * All of a small graph. Of a large one, the neighbours of `focus`, or else the path in `lit`, or
 * else the busiest queues.
 */
export function visibleNodes({ nodes }, { focus, lit, deadEnds, room }) {
  const all = [...nodes.values()].filter((node) => node.kind !== "consumers" && !isUnused(node));
  const path = busiest([...lit].map((id) => nodes.get(id)).filter(Boolean), room * 2);
  const queues = all.filter(({ kind }) => kind === "queue");
  const isSmall = queues.length <= room && all.length <= room * 2;
  let shown;
  if (focus) {
    // Dead letters are followed for one step only, or a retry loop would pull everything in.
    const near = new Set([focus, ...feeders(focus)]);
    const sources = (node) => (near.has(node) ? node.into.map(({ from }) => from) : feeders(node));
    const upstream = reach([focus], sources, room);
    const isNear = (node) => node === focus || feeders(node).includes(focus);
    const downstream = (node) => (node.kind === "exchange" || isNear(node) ? targets(node) : []);
    shown = [...upstream, ...reach([focus], downstream, room)];
  } else if (isSmall) shown = all;
  else if (path.length) shown = [];
  else shown = reach(busiest(queues.length ? queues : all, room), feeders, room);
  // Where a path ends, the bindings that did not match are the explanation.
  const missed = reach(
    path.filter(({ id }) => deadEnds.has(id)),
    targets,
    room / 3,
  );
  const visible = new Set([...shown, ...path, ...missed]);
  // A link that reads a queue takes its row from that queue.
  for (const node of visible) if (node.place === "consumers") visible.add(node.into[0].from);
  for (const node of [...visible]) {
    for (const { kind, to } of node.out) if (kind === "consumer") visible.add(to);
    const links = targets(node).filter(({ kind }) => kind === "link");
    for (const link of busiest(links, LINKS_PER_NODE)) visible.add(link);
  }
  return { visible, hiddenCount: all.filter((node) => !visible.has(node)).length };
}
