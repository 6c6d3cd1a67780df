import { get, path, put, remove } from "../core/api.js";
import { count } from "../core/format.js";
import { session } from "../core/session.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { choice, input, row, select, vhostField } from "../widgets/fields.js";
import { button, card, code, empty, heading, objectLink } from "../widgets/parts.js";
import { actionColumn, table } from "../widgets/table.js";

export const VHOST = {
  label: "Virtual host",
  owner: "vhost",
  limits: ["max-connections", "max-queues"],
};
export const USER = { label: "User", owner: "user", limits: ["max-connections", "max-channels"] };

const target = (kind, owner, name) => path`${kind.owner}-limits/${owner}/${name}`;

/** `rows` are the limits that are there now. */
function openLimitForm(kind, owners, rows) {
  const existing = ({ owner, name }) =>
    rows.find((each) => each.owner === owner && each.name === name);
  openForm({
    title: "Set a limit",
    action: "Save",
    body: (values) => [
      row(
        kind === VHOST ? vhostField(owners, "owner") : choice(kind.label, "owner", owners),
        select("Limit", "name", kind.limits),
      ),
      input("At most", "value", {
        type: "number",
        min: 0,
        required: true,
        help: existing(values) && `This replaces the present limit of ${existing(values).value}.`,
      }),
    ],
    async submit(values) {
      const { owner, name, value } = values;
      const expected = existing(values) ? { value: existing(values).value } : null;
      await put(target(kind, owner, name), { value: Number(value) }, expected);
      return `The limit of '${owner}' is saved.`;
    },
  });
}

function clear(kind, { owner, name, value }) {
  confirmAction({
    title: "Remove this limit?",
    vhost: kind === VHOST && owner,
    text: `'${owner}' will have no ${name}.`,
    action: "Remove",
    async submit() {
      await remove(target(kind, owner, name), { value });
      return "Limit removed.";
    },
  });
}

/** `only` narrows what is listed to one owner. */
export function limitCard(kind, found, owners, only) {
  const rows = found.flatMap((entry) =>
    Object.entries(entry.value).map(([name, value]) => ({ owner: entry[kind.owner], name, value })),
  );
  const shown = rows.filter(({ owner }) => !only || owner === only);
  const columns = [
    { label: kind.label, cell: ({ owner }) => objectLink(`${kind.owner}s`, owner) },
    { label: "Limit", cell: ({ name }) => code(name) },
    {
      label: "At most",
      numeric: true,
      cell: ({ value }) => (value < 0 ? "no limit" : count(value)),
    },
    actionColumn((limit) => button("Remove", () => clear(kind, limit), { tone: "small risky" })),
  ];
  return card(
    `${kind.label} limits`,
    shown.length
      ? table(columns, shown, { key: ({ owner, name }) => `${name} ${owner}` })
      : empty("No limits", `Set ${kind.limits.join(" or ")} to contain a client that leaks them.`),
    button("Set a limit", () => openLimitForm(kind, owners, rows), { tone: "small" }),
  );
}

export function limits() {
  let ofVhosts, ofUsers, users;
  return {
    title: "Limits",
    load: async () =>
      ([ofVhosts, ofUsers, users] = await Promise.all([
        get("vhost-limits"),
        get("user-limits"),
        get("users", { columns: "name" }),
      ])),
    render: () => [
      heading("Limits"),
      limitCard(VHOST, ofVhosts, session.vhosts, session.vhost),
      limitCard(
        USER,
        ofUsers,
        users.map(({ name }) => name),
      ),
    ],
  };
}
