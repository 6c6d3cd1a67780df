// What can be done with selected messages. Actions are `(object, pick) => buttons`. A pick is
// `{selection, size, messages, finish()}`, and `messages` are those of it that have been seen.

import { get, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural, someOf, withStraysShown } from "../core/format.js";
import { may } from "../core/session.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { namePicker } from "../widgets/fields.js";
import { button } from "../widgets/parts.js";
import { warnings } from "../widgets/review.js";
import { toast } from "../widgets/toast.js";
import { risksIn } from "./risks.js";

const MOST_CHECKED_QUEUES = 20;

async function send(target, pick, verb, extra = {}) {
  const { done, skipped } = await post(target, { ...pick.selection, ...extra });
  pick.finish();
  const gone = skipped.reduce((left, skip) => left - skip.count, pick.size - done);
  const left = skipped.map((skip) => ` Left ${count(skip.count)}: ${skip.reason}.`).join("");
  const rest = left + (gone > 0 ? ` ${count(gone)} had left already.` : "");
  toast(`${verb} ${plural(done, "message")}.${rest}`, rest ? "warn" : "good");
}

async function destinationOf(vhost, name) {
  try {
    return await get(path`queues/${vhost}/${name}`);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

function openMove(source, pick) {
  const { vhost, name } = source;
  const picker = namePicker();
  openForm({
    title: `Move ${plural(pick.size, "message")} from ${withStraysShown(name)}`,
    vhost,
    action: "Move",
    body: () => [
      picker("To queue", "destination", path`queues/${vhost}`),
      h("p.muted", "They keep their exchange, routing key and properties."),
    ],
    async review({ destination }) {
      const queue = await destinationOf(vhost, destination);
      // The broker refuses these, and says why.
      if (!queue || queue.exclusive || destination === name) return null;
      return warnings(risksIn(source, queue, pick));
    },
    submit: (destination) => send(path`queues/${vhost}/${name}/move`, pick, "Moved", destination),
  });
}

function openReplay(source, pick) {
  const { vhost, name } = source;
  const origins = Map.groupBy(pick.messages, (message) => message.died_in?.queue);
  origins.delete(undefined);
  const risksOf = async ([origin, messages]) => {
    const queue = await destinationOf(vhost, origin);
    if (!queue) return `'${origin}' no longer exists, so its messages stay here.`;
    return risksIn(source, queue, origins.size > 1 ? { messages, size: messages.length } : pick);
  };
  const unseen = pick.messages.length < pick.size || origins.size > MOST_CHECKED_QUEUES;
  confirmAction({
    title: `Replay ${plural(pick.size, "message")}?`,
    vhost,
    tone: "primary",
    action: "Replay",
    text: [
      "Each leaves this queue and returns to the one where it last died, with its old exchange and routing key. ",
      `That is ${someOf([...origins.keys()])}${unseen ? ", as far as you have seen them" : ""}.`,
    ],
    review: async () =>
      warnings(...(await Promise.all([...origins].slice(0, MOST_CHECKED_QUEUES).map(risksOf)))),
    submit: () => send(path`queues/${vhost}/${name}/replay`, pick, "Replayed"),
  });
}

function discardButton(vhost, target, pick, noun) {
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
    pick.messages.some((message) => message.died_in) &&
      button("Replay", () => openReplay(queue, pick), { tone: "small primary", symbol: "replay" }),
  ];
}

export function keptActions({ vhost, name, exclusive }, pick) {
  const target = path`queues/${vhost}/${name}/dead-letters/purge`;
  return !exclusive && discardButton(vhost, target, pick, "dead letter");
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
