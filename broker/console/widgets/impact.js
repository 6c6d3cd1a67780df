// Shows the broker's previews: what a change would touch, and what would go with a deletion.

import { previewOf, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, someOf, valueText, withStraysShown } from "../core/format.js";
import { confirmAction } from "./dialog.js";
import { checkbox } from "./fields.js";
import { stoppedLinks } from "./links.js";
import { aside, badge, badges, muted, notice } from "./parts.js";
import { warnings } from "./review.js";

// In a queue that flows, the count is never the same twice.
const SLACK = 0.1;

const orNone = (value) => (value === null ? "none" : valueText(value));

/** Each of `changes` is `[before, after]`. */
export const changesText = (changes) =>
  Object.entries(changes)
    .map(([name, [before, after]]) => `${name}: ${orNone(before)} → ${orNone(after)}`)
    .join(", ");

function lostPolicy(label, [before, after]) {
  if (before === null || before === after) return null;
  return badge(`loses ${label} ${before}${after === null ? "" : ` to ${after}`}`, "warn");
}

function touchedRow(each, namesVhost) {
  return h(
    "li",
    h("strong", h("bdi", withStraysShown(each.name))),
    each.kind === "exchange" && aside("exchange"),
    namesVhost && aside(`in ${each.vhost}`),
    " ",
    badges(
      each.dropped > 0 && badge(`drops ${count(each.dropped)}`, "bad"),
      each.dead_lettered > 0 && badge(`dead-letters ${count(each.dead_lettered)}`, "warn"),
      "expires_with" in each &&
        badge(`expires with ${plural(each.expires_with, "message")}`, "bad"),
      each.links_stopped?.map((name) => badge(`stops fetching from ${name}`, "warn")),
      each.links_started?.map((name) => badge(`fetches from ${name}`, "info")),
      lostPolicy("policy", each.policy),
      lostPolicy("operator policy", each.operator_policy),
    ),
    h("small", changesText(each.changes) || "Its settings stay as they are."),
    each.dead_end && h("small", `Dead letters are dropped, as ${each.dead_end}.`),
    each.estimated && h("small", "Only the first were read, and the rest are taken to be like them."),
  );
}

/** A review (see review.js) of a preview. Without `vhost`, each row names its own. */
export function impactReview(preview, vhost) {
  const { queues, exchanges, dropped, dead_lettered, lose_policy, expiring, touched } = preview;
  const { links_started: started, links_stopped: stopped } = preview;
  const objects = [queues && plural(queues, "queue"), exchanges && plural(exchanges, "exchange")];
  const where = vhost ? ` in virtual host '${vhost}'` : "";
  const said = [
    `This touches ${objects.filter(Boolean).join(" and ") || "no existing queue"}${where}.`,
    dropped > 0 && `It drops ${plural(dropped, "message")} at once.`,
    preview.set_aside > 0 && `${count(preview.set_aside)} of them can be put back for a while.`,
    dead_lettered > 0 && `It dead-letters ${plural(dead_lettered, "message")} at once.`,
    queues > 0 && !dropped && !dead_lettered && "No message is dropped now.",
    stopped > 0 && `It stops ${plural(stopped, "federation link")}.`,
    started > 0 && `It starts ${plural(started, "federation link")}.`,
    lose_policy > 0 && `${count(lose_policy)} will lose the present policy.`,
    expiring > 0 && `${plural(expiring, "queue")} without consumers will expire if left unused.`,
  ];
  const isGrave = dropped + dead_lettered + lose_policy + expiring + stopped > 0;
  const rest = queues + exchanges - touched.length;
  const rows = touched.map((each) => touchedRow(each, !vhost));
  const content = [
    notice(isGrave ? "warn" : "info", said.filter(Boolean).join(" ")),
    rows.length > 0 &&
      h("ul.touched", rows, rest > 0 && h("li", muted(`And ${count(rest)} more, none worse off.`))),
  ];
  const harm = { dropped, dead_lettered, lose_policy, expiring, stopped };
  return { content, harm, slack: SLACK, isGrave };
}

function dependants({ dead_letters_of: queues, alternate_of: exchanges }) {
  const named = (some) => someOf(some.names, some.count);
  return [
    queues?.count > 0 && notice("warn", `The dead letters of ${named(queues)} go here.`),
    exchanges?.count > 0 && notice("warn", `What ${named(exchanges)} cannot route goes here.`),
  ];
}

export const finality = (why) => h("p", "This cannot be undone", why ? `: ${why}.` : ".");

/**
 * Confirms a DELETE that destroys messages, and destroys no more of them than it has said.
 * `describe(preview)` gives the text. `undoing(preview)` says whether it can be undone, or has a
 * checkbox named `keep`. `finish(keep)` gives the toast.
 */
export function confirmLoss({ target, describe, undoing = () => finality(), finish, ...form }) {
  let firstCount = null;
  confirmAction({
    ...form,
    async review({ regardless }) {
      const preview = await remove(previewOf(target));
      const { messages } = preview;
      firstCount ??= messages;
      const content = [
        h("p", describe(preview)),
        undoing(preview),
        dependants(preview),
        warnings(stoppedLinks(preview)).content,
        // Or a queue that keeps filling could never be deleted.
        messages > firstCount && checkbox("Also discard whatever arrives meanwhile", "regardless"),
      ];
      const { dead_letters_of, alternate_of, links_stopped } = preview;
      const others = [dead_letters_of, alternate_of, links_stopped];
      const feeders = others.reduce((sum, some) => sum + (some?.count ?? 0), 0);
      return { content, messages, harm: regardless ? { feeders } : { feeders, messages } };
    },
    async submit({ regardless, keep }, shown) {
      const query = [!regardless && `if-at-most=${shown.messages}`, keep && "keep=true"];
      await remove(`${target}?${query.filter(Boolean).join("&")}`);
      return finish(keep);
    },
  });
}
