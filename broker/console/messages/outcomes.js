// What became of a published message at each queue, or would become of it.

import { h } from "../core/dom.js";
import { duration, plural, someOf } from "../core/format.js";
import { notice } from "../widgets/parts.js";

// For each outcome but `queued`: the words for what happened, and for what would.
const WORDS = {
  displaced_others: ["made room by pushing out the oldest", "would push out the oldest for it"],
  refused: ["refused it, being full", "would refuse it, being full"],
  duplicate: ["dropped it as a duplicate", "would drop it as a duplicate"],
  expired: ["let it expire at once", "would let it expire at once"],
  overflowed: ["pushed it out at once, being full", "would push it out at once, being full"],
};

const named = (queues) => someOf(queues.toSorted());

/** `route` is from `explain` or, if it `isSent`, from `publish`. */
export function outcomeNotice(route, isSent, ...more) {
  const { queued = [], displaced_others: crowded = [], delayed = [] } = route.outcomes;
  const takers = [...queued, ...crowded];
  const troubles = Object.entries(WORDS)
    .filter(([outcome]) => route.outcomes[outcome])
    .map(([outcome, words]) => `${named(route.outcomes[outcome])} ${words[isSent ? 0 : 1]}.`);
  if (route.duplicate_at !== null) {
    const verb = WORDS.duplicate[isSent ? 0 : 1];
    troubles.push(`The exchange '${route.duplicate_at}' ${verb}.`);
  }
  const reached = takers.length + delayed.length;
  const where = [
    takers.length > 0 && named(takers),
    delayed.length > 0 && `${named(delayed)}, after ${duration(route.delay_ms)}`,
  ];
  const places = `${where.filter(Boolean).join("; and ")}.`;
  const nobody = isSent ? "No queue took it" : "No queue would get it";
  let headline = [h("strong", nobody), troubles.length ? "." : `: ${route.reason}.`];
  if (reached && isSent) headline = `Published to ${places}`;
  else if (reached) headline = [h("strong", `Reaches ${plural(reached, "queue")}: `), places];
  // A direct reply goes to a consumer, and through no queue.
  else if (route.routed && !troubles.length) headline = "Published to a consumer of replies.";
  const lines = troubles.map((line) => h("div", line));
  return notice(reached && !troubles.length ? "good" : "warn", headline, more, lines);
}
