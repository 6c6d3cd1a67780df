// Dropped messages that are set aside: their source, and what can be done with a selection.
// A source is `{vhost, kind, name}`, and its kind is `queue`, `exchange` or `link`.

import { exchangeId, href } from "../core/address.js";
import { path } from "../core/api.js";
import { h } from "../core/dom.js";
import { exchangeName, plural, withStraysShown } from "../core/format.js";
import { may } from "../core/session.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { namePicker } from "../widgets/fields.js";
import { button } from "../widgets/parts.js";
import { discardButton, rehearse, send } from "./transfers.js";

const idOf = ({ kind, name }) => (kind === "exchange" ? exchangeId(name) : name);

export const sourceName = ({ kind, name }) => (kind === "exchange" ? exchangeName(name) : name);
export const droppedHref = (source) => href("dropped", source.vhost, source.kind, idOf(source));
export const droppedPath = (source) => path`dropped/${source.vhost}/${source.kind}/${idOf(source)}`;

/** Without a `destination`, each goes back where it was. */
function puttingBack(source, pick) {
  const target = `${droppedPath(source)}/put-back`;
  // Whatever queue they have left, a restart would keep them where they are now.
  const from = { vhost: source.vhost, durable: true };
  return {
    vhost: source.vhost,
    review: async ({ destination }) =>
      (await rehearse(from, target, { ...pick.selection, destination })).review,
    submit: ({ destination }) => send(target, pick, "Put back", { destination }),
  };
}

function openPutBack(source, pick) {
  const name = withStraysShown(sourceName(source));
  confirmAction({
    ...puttingBack(source, pick),
    title: `Put back ${plural(pick.size, "message")}?`,
    tone: "primary",
    action: "Put back",
    text:
      source.kind === "queue"
        ? `Each goes to the end of '${name}', marked as redelivered.`
        : `Each is routed through '${name}' again, at once.`,
  });
}

function openPutIn(source, pick) {
  const picker = namePicker();
  openForm({
    ...puttingBack(source, pick),
    title: `Put ${plural(pick.size, "message")} in a queue`,
    action: "Put in the queue",
    body: () => [
      picker("To queue", "destination", path`queues/${source.vhost}`),
      h("p.muted", "They keep their exchange, routing key and properties."),
    ],
  });
}

export function droppedActions(source, pick) {
  const { vhost, kind, name } = source;
  if (kind === "exchange" && !may("write", vhost, name)) return null;
  const mayFill = may("write", vhost, "");
  return [
    discardButton(vhost, `${droppedPath(source)}/discard`, pick, "dropped message"),
    mayFill && button("Put in…", () => openPutIn(source, pick), { tone: "small" }),
    (kind === "exchange" || (kind === "queue" && mayFill)) &&
      button("Put back", () => openPutBack(source, pick), {
        tone: "small primary",
        symbol: "replay",
      }),
  ];
}
