import { path, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { inVhost, session, vhostsToConfigure } from "../core/session.js";
import { QUEUE_ARGUMENTS, takes } from "../core/settings.js";
import { openForm } from "../widgets/dialog.js";
import { featureBadges } from "../widgets/features.js";
import { checkbox, input, row, select, vhostField } from "../widgets/fields.js";
import { pairEditor } from "../widgets/pair-editor.js";
import { button, empty, heading, queueLink } from "../widgets/parts.js";
import { absencesIn } from "../widgets/references.js";
import { warnings } from "../widgets/review.js";
import { headAge, queueStatus } from "../widgets/status.js";
import { countColumn, list, rateColumn, vhostColumn } from "../widgets/table.js";
import { emptyUnlessUnlisted, noPermissionNotice, unlistedNotice } from "../widgets/unlisted.js";

const TYPES = [
  ["", "The virtual host's default"],
  ["classic", "Classic"],
  ["quorum", "Quorum"],
  ["stream", "Stream"],
];

function openAddQueue() {
  const args = pairEditor("Arguments", { known: QUEUE_ARGUMENTS });
  openForm({
    title: "Add a queue",
    action: "Add queue",
    body: ({ type }) => [
      input("Name", "name", { required: true }),
      row(vhostField(vhostsToConfigure()), select("Type", "type", TYPES)),
      row(
        checkbox("Durable", "durable", { checked: true, help: "Survives a restart." }),
        checkbox("Auto-delete", "auto_delete", { help: "Goes when its last consumer does." }),
      ),
      args.render((name) => !type || takes(type, name)),
    ],
    review: async ({ vhost }) => warnings(await absencesIn(vhost, args.value())),
    async submit({ vhost, name, type, durable, auto_delete }) {
      const target = path`queues/${vhost}/${name}`;
      const table = { ...(type && { "x-queue-type": type }), ...args.value() };
      const flags = { durable: Boolean(durable), auto_delete: Boolean(auto_delete) };
      await put(target, { ...flags, arguments: table }, null);
      return `Queue '${name}' added to '${vhost}'.`;
    },
  });
}

export function queues() {
  const advice =
    "A queue holds messages until a consumer takes them. Declare one from a client, or add one here.";
  const rows = list({
    noun: "queue",
    source: () => inVhost("queues"),
    whenEmpty: () => emptyUnlessUnlisted("queues", empty("No queues yet", advice)),
    columns: () => [
      { label: "Name", sort: "name", cell: (q) => queueLink(q.vhost, q.name) },
      vhostColumn(),
      { label: "Features", minor: true, cell: featureBadges },
      { label: "Status", sort: "status", cell: queueStatus },
      countColumn("Ready", "messages_ready"),
      { label: "Oldest", minor: true, numeric: true, sort: "head_message_age", cell: headAge },
      countColumn("Unacked", "messages_unacknowledged", true),
      countColumn("Consumers", "consumers", true),
      rateColumn("In", "publish"),
      rateColumn("Out", "deliver_get"),
    ],
  });
  const add = () =>
    vhostsToConfigure().length > 0 &&
    button("Add a queue", openAddQueue, { tone: "primary", symbol: "add" });
  return {
    title: "Queues",
    load: rows.load,
    render: () => [
      heading("Queues", { actions: add() }),
      noPermissionNotice(session.vhost),
      unlistedNotice("queues"),
      h(".card", rows.render()),
    ],
  };
}
