// The permissions of one user or one virtual host, on names and on topics.

import { path, put, remove } from "../core/api.js";
import { confirmAction, openForm } from "./dialog.js";
import { input, row, select } from "./fields.js";
import { button, card, code, empty, muted, objectLink } from "./parts.js";
import { actionColumn, table } from "./table.js";

const NAMES = {
  title: "Permissions",
  noun: "permission",
  resource: "permissions",
  rights: {
    configure: ["Configure", "Names of queues and exchanges to declare and delete."],
    write: ["Write", "Exchanges to publish to, and queues to bind."],
    read: ["Read", "Queues to consume, browse and purge, and exchanges to bind from."],
  },
  absent: "A user needs a permission in a virtual host to connect to it.",
  revoked: "will lose all access to",
};
const TOPICS = {
  title: "Topic permissions",
  noun: "topic permission",
  resource: "topic-permissions",
  rights: {
    write: ["Write", "Routing keys to publish with. {username} and {vhost} are filled in."],
    read: ["Read", "Routing keys to bind with."],
  },
  absent: "Every routing key is allowed. Add one to narrow the keys on a topic exchange.",
  revoked: "will be free to use any routing key on this exchange in",
};

function openEdit(kind, given, choices) {
  const rights = Object.entries(kind.rights);
  const end = (label, name) =>
    select(label, name, given[name] === undefined ? choices : [given[name]]);
  openForm({
    title: `Set a ${kind.noun}`,
    action: "Save",
    body: () => [
      row(end("User", "user"), end("Virtual host", "vhost")),
      kind === TOPICS &&
        input("Exchange", "exchange", {
          required: true,
          value: given.exchange,
          readonly: "exchange" in given,
        }),
      rights.map(([name, [label, help]]) =>
        input(label, name, { help, class: "mono", value: given[name] ?? ".*" }),
      ),
      muted("Each is a regular expression: .* allows everything, and an empty one nothing."),
    ],
    async submit({ user, vhost, ...patterns }) {
      await put(path`${kind.resource}/${vhost}/${user}`, patterns);
      return "Permission saved.";
    },
  });
}

function revoke(kind, { user, vhost, exchange }) {
  confirmAction({
    title: `Remove this ${kind.noun}?`,
    text: `'${user}' ${kind.revoked} the virtual host '${vhost}'.`,
    action: "Remove",
    async submit() {
      await remove(
        path`${kind.resource}/${vhost}/${user}` + (kind === TOPICS ? path`/${exchange}` : ""),
      );
      return "Permission removed.";
    },
  });
}

function permissionCard(kind, given, choices, rows) {
  const pattern = (name) => (permission) =>
    permission[name] ? code(permission[name]) : muted("nothing");
  const columns = [
    given.user
      ? { label: "Virtual host", cell: (p) => objectLink("vhosts", p.vhost) }
      : { label: "User", cell: (p) => objectLink("users", p.user) },
    kind === TOPICS && { label: "Exchange", cell: (p) => p.exchange },
    ...Object.entries(kind.rights).map(([name, [label]]) => ({ label, cell: pattern(name) })),
    actionColumn((p) => [
      button("Edit", () => openEdit(kind, p), { tone: "small" }),
      button("Remove", () => revoke(kind, p), { tone: "small risky" }),
    ]),
  ];
  const key = (p) => JSON.stringify([p.user, p.vhost, p.exchange]);
  return card(
    kind.title,
    rows.length ? table(columns, rows, { key }) : empty(`No ${kind.noun}s`, kind.absent),
    button(`Set a ${kind.noun}`, () => openEdit(kind, given, choices), { tone: "small" }),
  );
}

/** `given` is `{user}` or `{vhost}`, and `choices` are the names for the other end. */
export function permissionCards(given, choices, permissions, topicPermissions) {
  return [
    permissionCard(NAMES, given, choices, permissions),
    permissionCard(TOPICS, given, choices, topicPermissions),
  ];
}
