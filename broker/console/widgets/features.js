// What is special about a queue or an exchange: in short for lists, and in full for its page.

import { href } from "../core/address.js";
import { count, duration, exchangeName, valueText } from "../core/format.js";
import { stringify } from "../core/json.js";
import { hasTag } from "../core/session.js";
import {
  EXCHANGE_ARGUMENTS,
  POLICY_KEYS,
  QUEUE_ARGUMENTS,
  amountOf,
  argumentFor,
  effective,
  settingOf,
} from "../core/settings.js";
import { aside, badge, badges, code, exchangeLink, link } from "./parts.js";

const KNOWN = { ...QUEUE_ARGUMENTS, ...EXCHANGE_ARGUMENTS, ...POLICY_KEYS };

export const hasRetries = (queue) => "next_retry_at" in queue;

export function featureBadges(object) {
  const [ttl, length, dead, alternate, groups, rate] = [
    "message-ttl",
    "max-length",
    "dead-letter-exchange",
    "alternate-exchange",
    "group-by",
    "delivery-rate",
  ].map((key) => effective(object, key));
  return badges(
    ["quorum", "stream"].includes(object.type) && badge(object.type, "queue"),
    !object.durable && badge("transient", "", "Gone after a restart"),
    object.exclusive && badge("exclusive", "", "Belongs to one connection"),
    object.auto_delete && badge("auto-delete"),
    object.internal && badge("internal", "", "Clients cannot publish to it"),
    typeof ttl === "number" && badge(`TTL ${duration(ttl)}`),
    typeof length === "number" && badge(`max ${count(length)}`),
    hasRetries(object) && badge("retries"),
    typeof groups === "string" && badge("groups", "", `By ${groups}`),
    rate != null && badge(`at most ${valueText(rate)}/s`),
    object.arguments["x-max-priority"] > 0 && badge("priorities"),
    object.arguments["x-single-active-consumer"] === true && badge("single active"),
    typeof dead === "string" && badge("dead-letters", "", `To ${exchangeName(dead)}`),
    typeof alternate === "string" && badge("alternate", "", `To ${alternate}`),
    object.policy && badge(`policy ${object.policy}`, "info"),
  );
}

function settingRow(vhost, [name, value], origin, overridden) {
  const setting = settingOf(KNOWN, name);
  let shown = code(valueText(value));
  if (setting && name.endsWith("-exchange") && typeof value === "string")
    shown = exchangeLink(vhost, value);
  else shown = amountOf(setting, value) || shown;
  const loses = overridden && [" ", badge(`overridden by policy ${overridden.policy}`, "warn")];
  return [setting?.label ?? name, [shown, setting && aside(origin ?? name), loses]];
}

/** Rows for `facts`. */
export function settingRows(object) {
  const { vhost, policy } = object;
  const own = Object.entries(object.arguments).filter(([name]) => name !== "x-queue-type");
  const inherited = Object.entries(object.effective_policy_definition ?? {});
  const overridden = (name) => object.overridden?.find(({ argument }) => argument === name);
  const origin = ([key, value]) => {
    const name = argumentFor(key);
    const differs = stringify(object.arguments[name] ?? value) !== stringify(value);
    return differs && !overridden(name) ? "by policy, but its own argument wins" : "by policy";
  };
  return [
    ["Durable", object.durable ? "Yes" : "No, it is gone after a restart"],
    ["Auto-delete", object.auto_delete && "Yes"],
    ...own.map((entry) => settingRow(vhost, entry, null, overridden(entry[0]))),
    ["Policy", policy && (hasTag("policymaker") ? link(href("policies"), policy) : policy)],
    ["Operator policy", object.operator_policy],
    ...inherited.map((entry) => settingRow(vhost, entry, origin(entry))),
  ];
}
