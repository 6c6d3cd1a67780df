// What can be done with selected messages. Actions are `(object, pick) => buttons`. A pick is
// `{selection, size, messages, finish()}`, and `messages` are those of it that have been seen.

import { get, path, post, previewOf } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, someOf, withStraysShown } from "../core/format.js";
import { may } from "../core/session.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { namePicker } from "../widgets/fields.js";
import { button } from "../widgets/parts.js";
import { together, warnings } from "../widgets/review.js";
import { toast } from "../widgets/toast.js";
import { risksIn } from "./risks.js";

const MOST_CHECKED_QUEUES = 20;
const GONE = "it is no longer waiting";

const staying = (skipped) => skipped.filter(({ reason }) => reason !== GONE);

export async function send(target, pick, verb, extra = {}) {
  const { done, skipped } = await post(target, { ...pick.selection, ...extra });
  pick.finish();
  const gone = staying(skipped).reduce((left, skip) => left - skip.count, pick.size - done);
  const said = [
    `${verb} ${plural(done, "message")}.`,
    ...staying(skipped).map((skip) => `Left ${count(skip.count)}: ${skip.reason}.`),
    gone > 0 && `${count(gone)} had been delivered or removed already.`,
  ].filter(Boolean);
  toast(said.join(" "), said.length > 1 ? "warn" : "good");
}

/** Where the broker would take the messages, and the warnings of that. */
export async function rehearse(source, target, body) {
  const { destinations, skipped } = await post(previewOf(target), body);
  const largest = destinations.toSorted((a, b) => b.messages - a.messages);
  const risksOf = async (arrivals) =>
    risksIn(source, await get(path`queues/${source.vhost}/${arrivals.queue}`), arrivals);
  const risks = await Promise.all(largest.slice(0, MOST_CHECKED_QUEUES).map(risksOf));
  const unchecked = largest.length - MOST_CHECKED_QUEUES;
  const review = warnings(
    ...risks,
    staying(skipped).map((skip) => `${count(skip.count)} would stay here: ${skip.reason}.`),
    unchecked > 0 && `The settings of ${plural(unchecked, "more queue")} were not checked.`,
  );
  return { destinations: largest, review };
}

function openMove(source, pick) {
  const { vhost, name } = source;
  const target = path`queues/${vhost}/${name}/move`;
  const picker = namePicker();
  openForm({
    title: `Move ${plural(pick.size, "message")} from ${withStraysShown(name)}`,
    vhost,
    action: "Move",
    body: () => [
      picker("To queue", "destination", path`queues/${vhost}`),
      h("p.muted", "They keep their exchange, routing key and properties."),
    ],
    review: async (to) => (await rehearse(source, target, { ...pick.selection, ...to })).review,
    submit: (to) => send(target, pick, "Moved", to),
  });
}

function openReplay(source, pick) {
  const target = path`queues/${source.vhost}/${source.name}/replay`;
  confirmAction({
    title: `Replay ${plural(pick.size, "message")}?`,
    vhost: source.vhost,
    tone: "primary",
    action: "Replay",
    text: "Each leaves this queue and returns to the one where it last died, with its old exchange and routing key.",
    async review() {
      const { destinations, review } = await rehearse(source, target, pick.selection);
      const shares = destinations.map((each) => `${count(each.messages)} to ${each.queue}`);
      return together(shares.length > 0 && { content: h("p", `${someOf(shares)}.`) }, review);
    },
    submit: () => send(target, pick, "Replayed"),
  });
}

export function discardButton(vhost, target, pick, noun) {
  const ask = () =>
    confirmAction({
      title: `Discard ${plural(pick.size, noun)}?`,
      vhost,
      text: "A discarded message is never delivered. This cannot be undone.",
      action: "Discard",
      dismiss: "Keep",
      submit: () => send(target, pick, "Discarded"),
    });
  return button("Discard…", ask, { tone: "small risky" });
}

export function queueActions(queue, pick) {
  if (queue.exclusive || !may("write", queue.vhost, "")) return null;
  return [
    button("Move…", () => openMove(queue, pick), { tone: "small" }),
    (pick.selection.all || pick.messages.some((message) => message.died_in)) &&
      button("Replay", () => openReplay(queue, pick), { tone: "small primary", symbol: "replay" }),
  ];
}

export function keptActions({ vhost, name, exclusive }, pick) {
  const target = path`queues/${vhost}/${name}/dead-letters/purge`;
  return !exclusive && discardButton(vhost, target, pick, "dead letter");
}

export function retryActions({ vhost, name, exclusive }, pick) {
  const target = path`queues/${vhost}/${name}/retries`;
  const release = () =>
    confirmAction({
      title: `Retry ${plural(pick.size, "message")} now?`,
      vhost,
      tone: "primary",
      action: "Retry",
      text: "Each is ready for a consumer at once, and keeps its count of failures.",
      submit: () => send(`${target}/release`, pick, "Released"),
    });
  return (
    !exclusive && [
      discardButton(vhost, `${target}/purge`, pick, "message"),
      button("Retry now", release, { tone: "small primary" }),
    ]
  );
}

export function delayedActions({ vhost, name }, pick) {
  const target = path`exchanges/${vhost}/${name}/delayed`;
  const release = () =>
    confirmAction({
      title: `Release ${plural(pick.size, "message")}?`,
      vhost,
      tone: "primary",
      action: "Release",
      text: "Each is routed now, ahead of its due time.",
      submit: () => send(`${target}/release`, pick, "Released"),
    });
  return (
    may("write", vhost, name) && [
      discardButton(vhost, `${target}/cancel`, pick, "delayed message"),
      button("Release now", release, { tone: "small primary" }),
    ]
  );
}
