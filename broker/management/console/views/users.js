import { go, href } from "../core/address.js";
import { get, patch, path, put, refuseExisting, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { logIn, session } from "../core/session.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { checkbox, input, row, select } from "../widgets/fields.js";
import {
  badge,
  badges,
  button,
  code,
  empty,
  heading,
  muted,
  objectLink,
} from "../widgets/parts.js";
import { permissionCards } from "../widgets/permissions.js";
import { list } from "../widgets/table.js";

const TAGS = {
  management: "Uses this console, within their permissions.",
  monitoring: "Also sees all connections, and the broker's health.",
  policymaker: "Also sets policies in their virtual hosts.",
  administrator: "Does everything, and manages users.",
};
const EVERYTHING = { configure: ".*", write: ".*", read: ".*" };

const isCustom = (tag) => !Object.hasOwn(TAGS, tag);
const tagBadges = ({ tags }) =>
  tags.length ? badges(tags.map((tag) => badge(tag, "info"))) : muted("AMQP only");
const chosenTags = (values) => Object.keys(TAGS).filter((tag) => values[tag]);

function tagFields(tags) {
  const boxes = Object.entries(TAGS).map(([tag, help]) =>
    checkbox(tag, tag, { help, checked: tags.includes(tag) }),
  );
  return h("fieldset.checks", h("legend", "Tags"), boxes);
}

function passwordFields(props) {
  const secret = { type: "password", autocomplete: "new-password" };
  return row(
    input("Password", "password", { ...secret, ...props }),
    input("Once more", "repeated", secret),
  );
}

function checkPassword({ password, repeated }) {
  if (password !== repeated) throw new Error("The two passwords differ.");
}

function openAddUser() {
  openForm({
    title: "Add a user",
    action: "Add user",
    body: () => [
      input("Name", "name", { required: true }),
      passwordFields({ required: true }),
      tagFields([]),
      select("Full access to", "vhost", [["", "No virtual host yet"], ...session.vhosts], {
        help: "Narrower permissions are set on the user's page.",
      }),
    ],
    async submit(values) {
      const { name, password, vhost } = values;
      checkPassword(values);
      await refuseExisting(path`users/${name}`, `The user '${name}'`);
      await put(path`users/${name}`, { password, tags: chosenTags(values) });
      if (vhost) await put(path`permissions/${vhost}/${name}`, EVERYTHING);
      go(href("users", name));
      return `User '${name}' added.`;
    },
  });
}

function openEditUser({ name, tags }) {
  openForm({
    title: `Edit ${name}`,
    action: "Save",
    body: () => [passwordFields({ help: "Leave empty to keep it." }), tagFields(tags)],
    async submit(values) {
      const { password } = values;
      checkPassword(values);
      await patch(path`users/${name}`, {
        tags: [...chosenTags(values), ...tags.filter(isCustom)],
        ...(password && { password }),
      });
      if (password && name === session.user.name) await logIn(name, password);
      return `User '${name}' saved.`;
    },
  });
}

function destroy(name) {
  const own = name === session.user.name ? " This is you, so you will be logged out." : "";
  confirmAction({
    title: `Delete ${name}?`,
    text: `Their permissions go too, and their connections close.${own}`,
    action: "Delete user",
    async submit() {
      await remove(path`users/${name}`);
      go(href("users"));
      return `User '${name}' deleted.`;
    },
  });
}

export function users() {
  let found, permissions;
  const access = ({ name }) => {
    const vhosts = permissions.filter(({ user }) => user === name).map(({ vhost }) => code(vhost));
    return vhosts.length ? badges(vhosts) : badge("no access", "warn");
  };
  const rows = list({
    noun: "user",
    whenEmpty: () => empty("No users", "Add one, so that clients can connect."),
    columns: () => [
      { label: "Name", sort: "name", cell: (u) => objectLink("users", u.name) },
      { label: "Tags", cell: tagBadges },
      { label: "Virtual hosts", cell: access },
      { label: "Password", minor: true, cell: (u) => (u.password_hash ? "Set" : muted("None")) },
    ],
  });
  const actions = button("Add a user", openAddUser, { tone: "primary", symbol: "add" });
  return {
    title: "Users",
    load: async () =>
      ([found, permissions] = await Promise.all([get("users"), get("permissions")])),
    render: () => [heading("Users", { actions }), h(".card", rows.render(found))],
  };
}

export function user(name) {
  let user, permissions, topics;

  async function load() {
    const target = path`users/${name}`;
    [user, permissions, topics] = await Promise.all([
      get(target),
      get(`${target}/permissions`),
      get(`${target}/topic-permissions`),
    ]);
  }

  function render() {
    const actions = [
      button("Delete", () => destroy(name), { tone: "risky" }),
      button("Change password or tags", () => openEditUser(user)),
    ];
    return [
      heading(name, { parent: ["users", "Users"], about: tagBadges(user), actions }),
      permissionCards({ user: name }, session.vhosts, permissions, topics),
    ];
  }

  return { title: name, load, render };
}
