// What surrounds every page: navigation, the choice of virtual host, alarms and failures.

import { go, href, listHref } from "./core/address.js";
import { h } from "./core/dom.js";
import { clockTime, compact } from "./core/format.js";
import { live, open, setPaused } from "./core/live.js";
import { chooseVhost, logOut, session } from "./core/session.js";
import { mayOpen, pageFor } from "./routes.js";
import { select } from "./widgets/fields.js";
import { icon } from "./widgets/icons.js";
import { code, empty, heading, iconButton, link, linkButton, notice } from "./widgets/parts.js";

const THEME = "leveret.theme";
const MENU = {
  "": [
    ["", "Overview", "overview"],
    ["map", "Map", "map"],
  ],
  Messages: [
    ["queues", "Queues", "queue"],
    ["exchanges", "Exchanges", "exchange"],
    ["unroutable", "Unroutable", "unroutable"],
    ["dropped", "Dropped", "dropped"],
    ["find", "Find", "search"],
    ["trace", "Trace", "trace"],
  ],
  Clients: [
    ["connections", "Connections", "connection"],
    ["channels", "Channels", "channel"],
    ["consumers", "Consumers", "consumer"],
    ["mqtt", "MQTT", "signal"],
  ],
  Links: [
    ["shovels", "Shovels", "link"],
    ["federation", "Federation", "federation"],
  ],
  Admin: [
    ["users", "Users", "user"],
    ["vhosts", "Virtual hosts", "vhost"],
    ["policies", "Policies", "policy"],
    ["limits", "Limits", "limit"],
    ["definitions", "Definitions", "file"],
  ],
};
const ALARMS = {
  memory: "Memory use is over its limit.",
  disk: "Free disk space is under its limit.",
  stall: "A write to the disk does not end.",
  database: "The cluster's database takes no commits.",
};

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";
let menuIsOpen = false;

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  localStorage.setItem(THEME, root.dataset.theme);
}

function switchVhost(event) {
  chooseVhost(event.target.value);
  // An address that names an object belongs to the virtual host that was just left.
  const address = href(live.page.section ?? "");
  // Nothing of the old one may stay on show, under the new one's name.
  live.overview = null;
  // A list keeps its filter, but a query that names objects goes too.
  const kept = live.page.queryNamesObjects ? location.hash : location.hash.split("?")[0];
  if (kept !== address) go(address);
  open(pageFor(location.hash));
}

function menuItem([section, label, symbol]) {
  const total = live.overview?.object_totals?.[section];
  const current = live.page?.section === section ? "page" : null;
  return h(
    "a",
    { href: href(section), "aria-current": current, onclick: () => (menuIsOpen = false) },
    icon(symbol),
    label,
    total > 0 && h("span.total", { "aria-hidden": true }, compact(total)),
  );
}

function menuGroup([title, items]) {
  const allowed = items.filter(([section]) => mayOpen(section));
  return allowed.length > 0 && [title && h(".menu-title", title), allowed.map(menuItem)];
}

function pulse() {
  const [tone, text] = live.lostSince
    ? ["bad", "Offline"]
    : live.paused
      ? ["warn", "Paused"]
      : ["good", "Live"];
  const toggle = () => setPaused(!live.paused);
  return h(
    ".sidebar-row",
    h("span.pulse", { class: tone }, text),
    live.paused
      ? iconButton("play", "Resume updates", toggle)
      : iconButton("pause", "Pause updates", toggle),
    iconButton("theme", "Switch between light and dark", switchTheme),
  );
}

function sidebar() {
  const vhosts = [["", "All virtual hosts"], ...session.vhosts];
  return h(
    "aside.sidebar",
    { class: menuIsOpen && "open" },
    h(
      ".brand",
      link("#/", h("img", { src: "logo.svg", alt: "", width: 28, height: 28 }), "Leveret"),
      session.vhost && h("span.chosen", code(session.vhost)),
      iconButton("menu", "Menu", () => (menuIsOpen = !menuIsOpen), { "aria-expanded": menuIsOpen }),
    ),
    session.vhosts.length > 1 &&
      select("Show", "scope", vhosts, { value: session.vhost, onchange: switchVhost }),
    h("nav.menu", { "aria-label": "Main" }, Object.entries(MENU).map(menuGroup)),
    h(
      "footer",
      pulse(),
      h(
        ".sidebar-row",
        h(
          "span.whoami",
          { title: session.user.tags.join(", ") },
          icon("user"),
          h("bdi", session.user.name),
        ),
        iconButton("leave", "Log out", logOut),
      ),
    ),
  );
}

function content() {
  const { title, loaded, error, render, section = "" } = live.page;
  if (error?.status === 404) {
    const back = linkButton(listHref(section), "Back to the list");
    return h(
      ".page",
      heading(title),
      h(".card", empty("Not found", "It does not exist, or no longer does.", back)),
    );
  }
  const isReady = loaded && live.overview;
  return [
    error && notice("bad", error.message),
    isReady ? h(".page", render()) : !error && !live.lostSince && h(".loading", "Loading…"),
  ];
}

export function shell() {
  const skip = () => document.querySelector("main").focus();
  const lost = live.lostSince && [
    h("strong", "Connection lost. "),
    `The broker has not answered since ${clockTime(live.lostSince)}, so this page may be out of date.`,
    !live.paused && " Trying again…",
  ];
  const alarm = (kind) => notice("bad", h("strong", "Publishers are blocked. "), ALARMS[kind]);
  return h(
    ".shell",
    h("button.button.skip", { onclick: skip }, "Skip to the page"),
    sidebar(),
    h(
      "main",
      { tabindex: -1, class: lost && "stale" },
      h(".banners", lost && notice("bad", lost), live.overview?.alarms?.map(alarm)),
      live.page && h("div", { key: location.hash.split("?")[0] }, content()),
    ),
  );
}
