import { go, href, listHref } from "../core/address.js";
import { edits, get, path, put } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural, withStraysShown } from "../core/format.js";
import { withHistory } from "../core/history.js";
import { live } from "../core/live.js";
import { FLOW, depthChart, rateChart } from "../widgets/chart.js";
import { confirmLoss } from "../widgets/impact.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { input, select } from "../widgets/fields.js";
import { badge, button, empty, heading, linkButton, none, objectLink } from "../widgets/parts.js";
import { permissionCards } from "../widgets/permissions.js";
import { countColumn, list, rateColumn } from "../widgets/table.js";
import { VHOST, limitCard } from "./limits.js";

function openVhostForm(existing) {
  openForm({
    title: existing ? `Edit ${withStraysShown(existing.name)}` : "Add a virtual host",
    action: existing ? "Save" : "Add virtual host",
    body: () => [
      !existing && input("Name", "name", { required: true }),
      input("Description", "description", { value: existing?.description }),
      select("Default queue type", "default_queue_type", ["classic", "quorum", "stream"], {
        value: (existing ?? live.overview).default_queue_type,
      }),
    ],
    async submit({ name = existing.name, ...settings }) {
      const { description, default_queue_type } = existing ?? {};
      const { changes, expected } = edits({ description, default_queue_type }, settings);
      await put(path`vhosts/${name}`, changes, existing ? expected : null);
      return `Virtual host '${name}' ${existing ? "saved" : "added"}.`;
    },
  });
}

function destroy({ name }) {
  confirmLoss({
    title: `Delete ${withStraysShown(name)}?`,
    vhost: name,
    action: "Delete virtual host",
    target: path`vhosts/${name}`,
    describe: ({ queues, messages, connections, messages_set_aside: aside }) =>
      `It has ${plural(queues, "queue")}, ${plural(messages, "message")} and ${plural(connections, "connection")}. They go with it, and so do its ${aside ? `${plural(aside, "dropped message")}, ` : ""}exchanges, policies, links and permissions.`,
    finish() {
      go(listHref("vhosts"));
      return `Virtual host '${name}' deleted.`;
    },
  });
}

function switchFirehose({ name, tracing }) {
  confirmAction({
    title: `Turn the firehose ${tracing ? "off" : "on"}?`,
    vhost: name,
    text: tracing
      ? "Nothing more is copied to amq.rabbitmq.trace."
      : "Each publish and delivery is copied to amq.rabbitmq.trace, until the broker restarts. Whoever may read that exchange can then see every message of this virtual host.",
    action: tracing ? "Turn off" : "Turn on",
    async submit() {
      await put(path`vhosts/${name}`, { tracing: !tracing }, { tracing });
      return `The firehose of '${name}' is ${tracing ? "off" : "on"}.`;
    },
  });
}

export function vhosts() {
  let found;
  const rows = list({
    noun: "virtual host",
    whenEmpty: () =>
      empty("No virtual hosts", "Add one, so that clients have somewhere to connect."),
    columns: () => [
      { label: "Name", sort: "name", cell: (v) => objectLink("vhosts", v.name) },
      { label: "Description", minor: true, cell: (v) => v.description || none() },
      countColumn("Ready", "messages_ready"),
      countColumn("Unacked", "messages_unacknowledged"),
      rateColumn("In", "publish"),
      rateColumn("Out", "deliver_get"),
    ],
  });
  const actions = button("Add a virtual host", () => openVhostForm(), {
    tone: "primary",
    symbol: "add",
  });
  return {
    title: "Virtual hosts",
    load: async () => (found = await get("vhosts")),
    render: () => [heading("Virtual hosts", { actions }), h(".card", rows.render(found))],
  };
}

export function vhost(name) {
  let vhost, permissions, topics, users, limits;

  async function load() {
    const target = path`vhosts/${name}`;
    [vhost, permissions, topics, users, limits] = await Promise.all([
      get(target, withHistory()),
      get(`${target}/permissions`),
      get(`${target}/topic-permissions`),
      get("users", { columns: "name" }),
      get(path`vhost-limits/${name}`),
    ]);
  }

  function render() {
    const actions = [
      linkButton(href("map", name), "Open the map", "map"),
      button("Firehose", () => switchFirehose(vhost)),
      button("Edit", () => openVhostForm(vhost)),
      button("Delete", () => destroy(vhost), { tone: "risky" }),
    ];
    const about = [
      vhost.description,
      vhost.tags.map((tag) => badge(tag)),
      vhost.default_queue_type !== "classic" &&
        badge(`${vhost.default_queue_type} by default`, "queue"),
      vhost.tracing && badge("firehose on", "warn"),
    ];
    return [
      heading(name, { parent: ["vhosts", "Virtual hosts"], about, actions }),
      h(".columns", depthChart(vhost), rateChart(vhost, FLOW)),
      permissionCards(
        { vhost: name },
        users.map((user) => user.name),
        permissions,
        topics,
      ),
      limitCard(VHOST, limits, [name]),
    ];
  }

  return { title: name, load, render };
}
