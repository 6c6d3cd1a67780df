// Purging, deleting and changing a queue.

import { go, listHref } from "../core/address.js";
import { edits, patch, path, previewOf, put } from "../core/api.js";
import { duration, plural, valueText, withStraysShown } from "../core/format.js";
import { refresh } from "../core/live.js";
import { CHANGEABLE_ARGUMENTS, settingOf, takes } from "../core/settings.js";
import { confirmLoss, finality, impactReview } from "../widgets/impact.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { checkbox } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { muted, notice } from "../widgets/parts.js";
import { absencesIn } from "../widgets/references.js";
import { together, warnings } from "../widgets/review.js";
import { reportFailure, toast } from "../widgets/toast.js";

export function purge({ vhost, name }) {
  confirmLoss({
    title: `Purge ${withStraysShown(name)}?`,
    vhost,
    action: "Purge",
    target: path`queues/${vhost}/${name}/contents`,
    describe({ messages, messages_ready: ready, messages_retrying: retrying }) {
      const kept = messages - ready - retrying;
      const parts = [
        plural(ready, "ready message"),
        retrying > 0 && plural(retrying, "retrying message"),
        kept > 0 && plural(kept, "kept dead letter"),
      ];
      return `This discards ${parts.filter(Boolean).join(" and ")}.`;
    },
    undoing({ keeps, keep_ms: time, cannot_keep: why }) {
      if (why && keeps) return notice("warn", `Only the newest can be put back: ${why}.`);
      if (why) return finality(why);
      const where = `under Dropped for ${duration(time)}`;
      if (keeps) return notice("info", `They stay ${where}, and can be put back.`);
      return checkbox(`Keep them ${where}`, "keep", { help: "Otherwise this cannot be undone." });
    },
    finish: (keep) => `Queue '${name}' purged.${keep ? " Its messages are under Dropped." : ""}`,
  });
}

export function destroy({ vhost, name }) {
  confirmLoss({
    title: `Delete ${withStraysShown(name)}?`,
    vhost,
    action: "Delete queue",
    target: path`queues/${vhost}/${name}`,
    describe: ({ messages, consumers }) =>
      `It has ${plural(messages, "message")} and ${plural(consumers, "consumer")}. Its messages and bindings go with it.`,
    finish() {
      go(listHref("queues"));
      return `Queue '${name}' deleted.`;
    },
  });
}

const overrideText = ({ argument, applies, policy }) =>
  `The policy '${policy}' overrides ${argument}: ${valueText(applies)} applies.`;

export function changeArguments({ vhost, name, type, arguments: all }) {
  const target = path`queues/${vhost}/${name}/arguments`;
  const initial = Object.fromEntries(
    Object.entries(all).filter(([argument]) => settingOf(CHANGEABLE_ARGUMENTS, argument)),
  );
  const args = pairEditor("Arguments", { known: CHANGEABLE_ARGUMENTS, initial, other: null });
  openForm({
    title: `Change ${withStraysShown(name)}`,
    vhost,
    action: "Save",
    body: () => [
      args.render((argument) => takes(type, argument)),
      muted("A client that declares this queue with the old arguments will be refused."),
    ],
    async review() {
      const { changes, expected, isEmpty } = edits(initial, args.value());
      if (isEmpty) return null;
      const preview = await patch(previewOf(target), changes, expected);
      const impact = impactReview(preview, vhost);
      const overridden = preview.overridden.map((each) => notice("warn", overrideText(each)));
      const idle = !overridden.length && notice("info", "The queue's settings stay as they are.");
      const content = [overridden, preview.queues ? impact.content : idle];
      return together(warnings(await absencesIn(vhost, changes)), { ...impact, content });
    },
    async submit() {
      const { changes, expected, isEmpty } = edits(initial, args.value());
      if (isEmpty) return "Nothing was edited, so nothing has changed.";
      const { overridden } = await patch(target, changes, expected);
      if (!overridden) return "Arguments changed.";
      toast(`Arguments saved. ${overridden.map(overrideText).join(" ")}`, "warn");
    },
  });
}

export function pause({ vhost, name }) {
  confirmAction({
    title: `Pause ${withStraysShown(name)}?`,
    vhost,
    tone: "primary",
    action: "Pause",
    text: "It delivers nothing until it is resumed. Publishing, limits and expiry go on.",
    async submit() {
      await put(path`queues/${vhost}/${name}/pause`);
      return `Queue '${name}' paused.`;
    },
  });
}

export async function resume({ vhost, name }) {
  const done = () => toast(`Queue '${name}' resumed.`);
  await put(path`queues/${vhost}/${name}/resume`).then(done, reportFailure);
  await refresh();
}
