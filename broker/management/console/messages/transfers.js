// What can be done with selected messages. An action is `(pick) => button`, where a pick is
// `{selection, size, messages, finish()}`, and `messages` are those of it that have been seen.

import { path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { may } from "../core/session.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { namePicker } from "../widgets/fields.js";
import { button } from "../widgets/parts.js";
import { toast } from "../widgets/toast.js";

const subject = ({ size, selection }) =>
  selection.all ? `all messages (${count(size)} when last counted)` : plural(size, "message");

async function send(target, pick, verb, extra = {}) {
  const { done, skipped } = await post(target, { ...pick.selection, ...extra });
  pick.finish();
  const left = skipped.map((skip) => ` Left ${count(skip.count)}: ${skip.reason}.`).join("");
  toast(`${verb} ${plural(done, "message")}.${left}`, left ? "warn" : "good");
}

export function queueActions(vhost, name) {
  const replay = (pick) =>
    openForm({
      title: `Replay ${subject(pick)}?`,
      action: "Replay",
      body: () =>
        h(
          "p",
          "Each leaves this queue and returns to the one where it last died, with its old exchange and routing key.",
        ),
      submit: () => send(path`queues/${vhost}/${name}/replay`, pick, "Replayed"),
    });
  const move = (pick) => {
    const picker = namePicker();
    openForm({
      title: `Move ${subject(pick)}`,
      action: "Move",
      body: () => [
        picker("To queue", "destination", path`queues/${vhost}`),
        h("p.muted", "They keep their exchange, routing key and properties."),
      ],
      submit: (destination) => send(path`queues/${vhost}/${name}/move`, pick, "Moved", destination),
    });
  };
  return (pick) =>
    may("write", vhost, "") && [
      button("Move…", () => move(pick), { tone: "small" }),
      pick.messages.some((message) => message.died_in) &&
        button("Replay", () => replay(pick), { tone: "small primary", symbol: "replay" }),
    ];
}

export function delayedActions(vhost, name) {
  const release = (pick) =>
    openForm({
      title: `Release ${subject(pick)}?`,
      action: "Release",
      body: () => h("p", "Each is routed now, ahead of its due time."),
      submit: () => send(path`exchanges/${vhost}/${name}/delayed/release`, pick, "Released"),
    });
  const cancel = (pick) =>
    confirmAction({
      title: `Cancel ${subject(pick)}?`,
      text: "A cancelled message is discarded, and never delivered. This cannot be undone.",
      action: "Discard",
      submit: () => send(path`exchanges/${vhost}/${name}/delayed/cancel`, pick, "Cancelled"),
    });
  return (pick) =>
    may("write", vhost, name) && [
      button("Cancel delivery", () => cancel(pick), { tone: "small risky" }),
      button("Release now", () => release(pick), { tone: "small primary" }),
    ];
}
