import { go, href, listHref } from "../core/address.js";
import { edits, get, patch, path, previewOf, put, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { someOf, withStraysShown } from "../core/format.js";
import { session } from "../core/session.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { checkbox, input, row, select } from "../widgets/fields.js";
import { stoppedLinks } from "../widgets/links.js";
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
import { warnings } from "../widgets/review.js";
import { list } from "../widgets/table.js";
import { toast } from "../widgets/toast.js";
import { USER, limitCard } from "./limits.js";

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
      await put(path`users/${name}`, { password, tags: chosenTags(values) }, null);
      // The user is there now, so this form cannot be sent again.
      const failed = (error) => toast(`'${name}' has no permissions yet. ${error.message}`, "bad");
      if (vhost) await put(path`permissions/${vhost}/${name}`, EVERYTHING).catch(failed);
      go(href("users", name));
      return `User '${name}' added.`;
    },
  });
}

/** What follows if a user is left with only these tags. */
async function tagWarnings({ name, tags }, kept) {
  const lost = tags.filter((tag) => !kept.includes(tag));
  const isOther = (each) =>
    each.name !== name && each.tags.includes("administrator") && each.password_hash;
  const isLast = lost.includes("administrator") && !(await get("users")).some(isOther);
  return [
    isLast &&
      `'${name}' is the last administrator. After this, only the command line can manage users.`,
    lost.length > 0 && name === session.user.name && "This is you, so you will be logged out.",
  ];
}

function openEditUser(user) {
  const { name, tags, password_hash } = user;
  const tagsIn = (values) => [
    ...tags.filter((tag) => isCustom(tag) || values[tag]),
    ...chosenTags(values).filter((tag) => !tags.includes(tag)),
  ];
  openForm({
    title: `Edit ${withStraysShown(name)}`,
    action: "Save",
    body: () => [passwordFields({ help: "Leave empty to keep it." }), tagFields(tags)],
    async review(values) {
      checkPassword(values);
      return warnings(await tagWarnings(user, tagsIn(values)));
    },
    async submit(values) {
      const { password } = values;
      const { changes, expected, isEmpty } = edits({ tags }, { tags: tagsIn(values) });
      if (isEmpty && !password) return "Nothing was edited, so nothing has changed.";
      await patch(
        path`users/${name}`,
        { ...changes, ...(password && { password }) },
        { ...expected, ...(password && { password_hash }) },
      );
      return `User '${name}' saved.`;
    },
  });
}

function destroy(user, permissions) {
  const { name, tags } = user;
  const vhosts = someOf(permissions.map(({ vhost }) => `'${vhost}'`));
  const access = vhosts ? `Their permissions in ${vhosts} go too` : "They have no permissions";
  confirmAction({
    title: `Delete ${withStraysShown(name)}?`,
    text: `${access}, and their connections close.`,
    action: "Delete user",
    async review() {
      const preview = await remove(previewOf(path`users/${name}`));
      return warnings(await tagWarnings(user, []), stoppedLinks(preview));
    },
    async submit() {
      await remove(path`users/${name}`, { tags });
      go(listHref("users"));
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
  let user, permissions, topics, limits;

  async function load() {
    const target = path`users/${name}`;
    [user, permissions, topics, limits] = await Promise.all([
      get(target),
      get(`${target}/permissions`),
      get(`${target}/topic-permissions`),
      get(path`user-limits/${name}`),
    ]);
  }

  function render() {
    const actions = [
      button("Delete", () => destroy(user, permissions), { tone: "risky" }),
      button("Change password or tags", () => openEditUser(user)),
    ];
    return [
      heading(name, { parent: ["users", "Users"], about: tagBadges(user), actions }),
      permissionCards({ user: name }, session.vhosts, permissions, topics),
      limitCard(USER, limits, [name]),
    ];
  }

  return { title: name, load, render };
}
