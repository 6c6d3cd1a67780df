// Who is logged in, what they may do, and which virtual host they look at.

import { exchangeId } from "./address.js";
import { get, openSession, path, remove, useSessionKey } from "./api.js";
import { comeBack } from "./sign-on.js";

// Two brokers can share an origin behind a proxy.
const KEY = `leveret.session ${location.pathname.replace(/[^/]*$/, "")}`;
const LOGOUT_URL = `${KEY} logout`;
const VHOST = "leveret.vhost";
const RETRY_MS = 2000;
const ENDED =
  "Your session has ended. That happens after an hour without use, when your password " +
  "changes or your token runs out, and when you lose a tag or your user is deleted.";

// `vhost` is "" for all of them. `notice` says why the login form is showing.
export const session = { user: null, vhosts: [], vhost: "", notice: "" };

let key = null;
let loggingOut = null;
let changed = () => {};

export function whenLoginChanges(callback) {
  changed = callback;
}

function leave(notice = "") {
  key = null;
  useSessionKey("");
  Object.assign(session, { user: null, vhosts: [], notice });
  changed();
}

/** Takes up the login that all tabs share, or the lack of one. */
async function followStoredKey() {
  const stored = localStorage.getItem(KEY);
  if (stored === key) return;
  leave(stored ? session.notice : "");
  if (!stored) return;
  useSessionKey((key = stored));
  try {
    const [user] = await Promise.all([get("whoami"), loadVhosts()]);
    if (key === stored) Object.assign(session, { user, notice: "" });
    changed();
  } catch (error) {
    if (key !== stored) return;
    if (error.status === 401) return endLogin();
    // The session is still there when the broker is back.
    leave(error.message);
    setTimeout(followStoredKey, RETRY_MS);
  }
}

function store({ key, logoutUrl = "" }) {
  localStorage.setItem(LOGOUT_URL, logoutUrl);
  localStorage.setItem(KEY, key);
}

export async function logIn(name, password) {
  // Or the late answer to a logout would clear the new cookie.
  await loggingOut;
  store(await openSession(name, password));
  await followStoredKey();
}

export function endLogin(notice = ENDED) {
  // Another tab may have logged in anew.
  if (localStorage.getItem(KEY) === key) localStorage.removeItem(KEY);
  leave(notice);
}

export function logOut() {
  loggingOut = remove("session").catch(() => {});
  // Without its key the cookie is of no use, even if the broker cannot be told.
  localStorage.removeItem(KEY);
  leave();
  // Or the provider would let the next person at this browser in without asking.
  const atProvider = localStorage.getItem(LOGOUT_URL);
  if (atProvider) location.assign(atProvider);
}

export async function resume() {
  // Version 0.1.0 kept the password there, and a tab can outlive an upgrade.
  sessionStorage.removeItem("leveret.login");
  session.vhost = sessionStorage.getItem(VHOST) ?? "";
  try {
    const opened = await comeBack();
    if (opened) store(opened);
  } catch (error) {
    session.notice = error.message;
  }
  addEventListener("storage", followStoredKey);
  // A page that comes back from the browser's cache has heard nothing meanwhile.
  addEventListener("pageshow", followStoredKey);
  return followStoredKey();
}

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
  const vhost = path`${session.vhost}`;
  return nested ? `vhosts/${vhost}/${kind}` : `${kind}/${vhost}`;
}

/** The chosen virtual host, or else all of them. */
export const vhostsInView = () => (session.vhost ? [session.vhost] : session.vhosts);

/** Whether a list can have rows from several virtual hosts. */
export const mixesVhosts = () => vhostsInView().length > 1;

/** A monitor sees the totals of every virtual host, but not what is in it. */
export const mayList = (vhost) => hasTag("administrator") || Boolean(permissionIn(vhost));

export function hasTag(tag) {
  return session.user.tags.includes(tag) || session.user.tags.includes("administrator");
}

export function permissionIn(vhost) {
  return session.user.permissions.find((permission) => permission.vhost === vhost);
}

/** Whether to offer an action. The broker has the last word. */
export function may(right, vhost, name) {
  if (permissionIn(vhost)?.decided_by) return true;
  const pattern = permissionIn(vhost)?.[right];
  if (!pattern) return false;
  try {
    return new RegExp(pattern, "u").test(exchangeId(name));
  } catch {
    // PCRE's syntax, which a browser does not know all of.
    return true;
  }
}

export function vhostsToConfigure() {
  const allows = (vhost) =>
    permissionIn(vhost)?.decided_by || !["", "^$"].includes(permissionIn(vhost)?.configure ?? "");
  return vhostsInView().some(allows) ? session.vhosts.filter(allows) : [];
}
