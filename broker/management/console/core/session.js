// Who is logged in, what they may do, and which virtual host they look at.

import { authorizeAs, get, path } from "./api.js";

const LOGIN = "leveret.login";
const VHOST = "leveret.vhost";

// `vhost` is "" for all of them. `notice` says why the login form is showing.
export const session = { user: null, vhosts: [], vhost: "", notice: "" };

// The login is kept for the life of a tab only. A new tab asks the open ones for it.
const tabs = new BroadcastChannel("leveret");
let changed = () => {};

export function whenLoginChanges(callback) {
  changed = callback;
}

async function enter(header) {
  authorizeAs(header);
  const user = await get("whoami");
  await loadVhosts();
  sessionStorage.setItem(LOGIN, header);
  Object.assign(session, { user, notice: "" });
  changed();
}

export function logIn(name, password) {
  const bytes = new TextEncoder().encode(`${name}:${password}`);
  return enter(`Basic ${btoa(String.fromCharCode(...bytes))}`);
}

export function endLogin(notice = "") {
  sessionStorage.removeItem(LOGIN);
  authorizeAs("");
  Object.assign(session, { user: null, vhosts: [], notice });
  changed();
}

export function logOut() {
  tabs.postMessage({ loggedOut: sessionStorage.getItem(LOGIN) });
  endLogin();
}

export async function resume() {
  session.vhost = sessionStorage.getItem(VHOST) ?? "";
  const header = sessionStorage.getItem(LOGIN);
  if (header) await enter(header).catch((error) => (session.notice = error.message));
  else tabs.postMessage({ asking: true });
}

tabs.onmessage = ({ data }) => {
  const header = sessionStorage.getItem(LOGIN);
  if (data.asking && session.user) tabs.postMessage({ header });
  else if (data.header && !session.user) enter(data.header).catch((e) => endLogin(e.message));
  else if (header && data.loggedOut === header) endLogin();
};

export async function loadVhosts() {
  session.vhosts = (await get("vhosts", { columns: "name" })).map(({ name }) => name).sort();
  if (!session.vhosts.includes(session.vhost)) session.vhost = "";
}

export function chooseVhost(name) {
  session.vhost = name;
  sessionStorage.setItem(VHOST, name);
}

/** The API's list of `kind`, narrowed to the chosen virtual host. */
export function inVhost(kind) {
  if (!session.vhost) return kind;
  const nested = kind === "connections" || kind === "channels";
  return nested ? path`vhosts/${session.vhost}/${kind}` : path`${kind}/${session.vhost}`;
}

/** The virtual hosts whose objects the user may work with, the chosen one first. */
export function usableVhosts() {
  const usable = session.vhosts.filter(permissionIn);
  const first = session.vhost || "/";
  return usable.includes(first) ? [first, ...usable.filter((name) => name !== first)] : usable;
}

export function hasTag(tag) {
  return session.user.tags.includes(tag) || session.user.tags.includes("administrator");
}

function permissionIn(vhost) {
  return session.user.permissions.find((permission) => permission.vhost === vhost);
}

/** Whether to offer an action. The broker has the last word. */
export function may(right, vhost, name) {
  const pattern = permissionIn(vhost)?.[right];
  if (!pattern) return false;
  try {
    return new RegExp(pattern, "u").test(name || "amq.default");
  } catch {
    // Python's syntax, which a browser does not know all of.
    return true;
  }
}

export function vhostsToConfigure() {
  return usableVhosts().filter((vhost) => !["", "^$"].includes(permissionIn(vhost).configure));
}
