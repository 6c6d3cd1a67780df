// The permissions of one user or one virtual host, on names and on topics.

import { path, previewOf, put, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { confirmAction, openForm } from "./dialog.js";
import { choice, input, row, vhostField } from "./fields.js";
import { stoppedLinks } from "./links.js";
import { button, card, code, empty, muted, notice, objectLink } from "./parts.js";
import { warnings } from "./review.js";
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

const patternsOf = (kind, permission) =>
  Object.fromEntries(Object.keys(kind.rights).map((right) => [right, permission[right]]));

/** `given` has the ends that are fixed, and `rows` are the permissions that are there now. */
function openEdit(kind, given, choices, rows) {
  const existing = (values) => {
    const ends = { ...given, ...values };
    return rows.find((p) => ["user", "vhost", "exchange"].every((end) => p[end] === ends[end]));
  };
  const body = (values) => {
    const old = existing(values);
    const pattern = ([name, [label, help]]) =>
      input(label, name, { help, class: "mono", value: old?.[name] ?? ".*" });
    return [
      row(
        choice("User", "user", given.user ? [given.user] : choices),
        vhostField(given.vhost ? [given.vhost] : choices),
      ),
      kind === TOPICS &&
        input("Exchange", "exchange", {
          required: true,
          value: given.exchange,
          readonly: "exchange" in given,
        }),
      old && notice("info", `This ${kind.noun} exists, and these are its patterns.`),
      // Anew for each, so that nothing typed for one is saved over another.
      h(".fields", { key: JSON.stringify(old ?? null) }, Object.entries(kind.rights).map(pattern)),
      muted("Each is a regular expression: .* allows everything, and an empty one nothing."),
    ];
  };
  openForm({
    title: `Set a ${kind.noun}`,
    action: "Save",
    body,
    async submit(values) {
      const { user, vhost, ...patterns } = values;
      const old = existing(values);
      const expected = old ? patternsOf(kind, old) : null;
      await put(path`${kind.resource}/${vhost}/${user}`, patterns, expected);
      return `The ${kind.noun} of '${user}' in '${vhost}' is saved.`;
    },
  });
}

function revoke(kind, permission) {
  const { user, vhost, exchange } = permission;
  confirmAction({
    title: `Remove this ${kind.noun}?`,
    vhost,
    text: `'${user}' ${kind.revoked} the virtual host '${vhost}'.`,
    action: "Remove",
    async review() {
      const target = previewOf(path`permissions/${vhost}/${user}`);
      return kind !== TOPICS && warnings(stoppedLinks(await remove(target)));
    },
    async submit() {
      const end = kind === TOPICS ? path`/${exchange}` : "";
      await remove(path`${kind.resource}/${vhost}/${user}` + end, patternsOf(kind, permission));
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
      button("Edit", () => openEdit(kind, p, [], rows), { tone: "small" }),
      button("Remove", () => revoke(kind, p), { tone: "small risky" }),
    ]),
  ];
  const key = (p) => JSON.stringify([p.user, p.vhost, p.exchange]);
  return card(
    kind.title,
    rows.length ? table(columns, rows, { key }) : empty(`No ${kind.noun}s`, kind.absent),
    button(`Set a ${kind.noun}`, () => openEdit(kind, given, choices, rows), { tone: "small" }),
  );
}

/** `given` is `{user}` or `{vhost}`, and `choices` are the names for the other end. */
export function permissionCards(given, choices, permissions, topicPermissions) {
  return [
    permissionCard(NAMES, given, choices, permissions),
    permissionCard(TOPICS, given, choices, topicPermissions),
  ];
}
