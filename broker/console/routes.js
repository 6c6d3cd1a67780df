// Which view an address names. The addresses are RabbitMQ's, so that its links work here.

import { h } from "./core/dom.js";
import { hasTag } from "./core/session.js";
import { channel, channels } from "./views/channels.js";
import { connection, connections } from "./views/connections.js";
import { consumers } from "./views/consumers.js";
import { definitions } from "./views/definitions.js";
import { dropped, droppedFrom } from "./views/dropped.js";
import { exchange } from "./views/exchange.js";
import { exchanges } from "./views/exchanges.js";
import { federation } from "./views/federation.js";
import { find } from "./views/find.js";
import { limits } from "./views/limits.js";
import { map } from "./views/map.js";
import { mqtt, mqttClient } from "./views/mqtt.js";
import { overview } from "./views/overview.js";
import { policies } from "./views/policies.js";
import { queue } from "./views/queue.js";
import { queues } from "./views/queues.js";
import { shovels } from "./views/shovels.js";
import { trace } from "./views/trace.js";
import { unroutable } from "./views/unroutable.js";
import { user, users } from "./views/users.js";
import { vhost, vhosts } from "./views/vhosts.js";
import { empty, linkButton } from "./widgets/parts.js";

const LINK_TAGS = ["monitoring", "policymaker"];
// RabbitMQ has one page for a link's status and another for its parameter.
const ALIASES = new Map([
  ["dynamic-shovels", "shovels"],
  ["federation-upstreams", "federation"],
]);

// `one` shows a single object, which takes `names` path segments to name.
// Of a list of tags, any one will do.
const SECTIONS = new Map([
  ["", { all: overview }],
  ["nodes", { all: overview }],
  ["map", { all: map }],
  ["queues", { all: queues, one: queue, names: 2 }],
  ["exchanges", { all: exchanges, one: exchange, names: 2 }],
  ["unroutable", { all: unroutable }],
  ["dropped", { all: dropped, one: droppedFrom, names: 3 }],
  ["find", { all: find }],
  ["trace", { all: trace }],
  ["connections", { all: connections, one: connection, names: 1 }],
  ["channels", { all: channels, one: channel, names: 1 }],
  ["consumers", { all: consumers }],
  ["mqtt", { all: mqtt, one: mqttClient, names: 2 }],
  ["shovels", { all: shovels, tag: LINK_TAGS }],
  ["federation", { all: federation, tag: LINK_TAGS }],
  ["users", { all: users, one: user, names: 1, tag: "administrator" }],
  ["vhosts", { all: vhosts, one: vhost, names: 1, tag: "administrator" }],
  ["policies", { all: policies, tag: "policymaker" }],
  ["limits", { all: limits, tag: "administrator" }],
  ["definitions", { all: definitions, tag: "administrator" }],
]);

export function mayOpen(section) {
  const { tag } = SECTIONS.get(section);
  return !tag || [tag].flat().some(hasTag);
}

function deadEnd(title, advice) {
  const home = linkButton("#/", "Go to the overview");
  return { title, render: () => h(".card", empty(title, advice, home)) };
}

export function pageFor(hash) {
  let section, names;
  try {
    [section, ...names] = hash
      .replace(/^#\/?|\/?(\?.*)?$/g, "")
      .split("/")
      .map(decodeURIComponent);
  } catch {
    return deadEnd("No such page", "The address has a % that starts no valid escape.");
  }
  section = ALIASES.get(section) ?? section;
  const route = SECTIONS.get(section);
  if (!route) return deadEnd("No such page", "The console has no page at this address.");
  if (!mayOpen(section))
    return deadEnd("Not allowed", `This page needs the ${[route.tag].flat().join(" or ")} tag.`);
  const view = route.one && names.length >= route.names ? route.one : route.all;
  return { section, ...view(...names) };
}
