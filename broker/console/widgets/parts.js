// The small pieces that pages are made of.

import { exchangeId, href, listHref } from "../core/address.js";
import { h } from "../core/dom.js";
import * as format from "../core/format.js";
import { icon } from "./icons.js";

export const link = (address, ...content) => h("a", { href: address }, content);
export const muted = (...content) => h("span.muted", content);
export const aside = (text) => text && [" ", h("small.aside", text)];
export const none = () => h("span.faint", "–");
export const badge = (text, tone, title) => h("span.badge", { class: tone, title }, text);
export const badges = (...items) => h("span.badges", items);
export const code = (text) => (text === "" ? h("span.faint", "(empty)") : h("code", text));
export const nameCode = (name) => code(format.withStraysShown(name));
export const vhostLabel = (name) => h("span", "Virtual host ", nameCode(name));
export const number = (value) => (value ? format.count(value) : h("span.faint", "0"));
export const rate = (value) => (value ? format.perSecond(value) : none());
export const moment = (ms) => h("time", { title: format.dateTime(ms) }, format.relativeTime(ms));

// `bdi` keeps a right-to-left name from reordering the text around it.
export const nameText = (name) => h("bdi.name", format.withStraysShown(name));
const nameLink = (address, name) =>
  h("a.name", { href: address }, h("bdi", format.withStraysShown(name)));
export const objectLink = (section, name, label = name) => nameLink(href(section, name), label);
export const queueLink = (vhost, name) => nameLink(href("queues", vhost, name), name);

export function exchangeLink(vhost, name) {
  return nameLink(href("exchanges", vhost, exchangeId(name)), format.exchangeName(name));
}

/** Clients often give many connections one name, so the address stands beside it. */
const peerAside = (connection) =>
  connection.user_provided_name != null && aside(format.peerAddress(connection));

export function connectionLink(connection) {
  const label = format.clientName(connection);
  return [objectLink("connections", connection.name, label), peerAside(connection)];
}

/** For a channel, or the `channel_details` of a consumer or a publisher. */
export function channelLink(channel) {
  const label = format.channelName(channel);
  const connection = channel.connection_details ?? channel;
  return [objectLink("channels", channel.name, label), peerAside(connection)];
}

export function button(label, onclick, { tone, symbol, ...props } = {}) {
  const content = [symbol && icon(symbol), label];
  return h("button.button", { type: "button", class: tone, onclick, ...props }, content);
}

export function iconButton(symbol, label, onclick, props = {}) {
  const named = { "aria-label": label, title: label };
  return h("button.icon-button", { type: "button", onclick, ...named, ...props }, icon(symbol));
}

export const linkButton = (address, label, symbol) =>
  h("a.button", { href: address }, symbol && icon(symbol), label);

export function heading(title, { parent, about, actions } = {}) {
  return h(
    "header.heading",
    h(
      ".heading-text",
      parent && h(".crumb", link(listHref(parent[0]), parent[1]), " /"),
      h("h1", h("bdi", format.withStraysShown(title))),
      about && h(".about", about),
    ),
    h(".actions", actions),
  );
}

export function card(title, body, actions) {
  return h(
    "section.card",
    { "aria-label": title },
    h("header", h("h2", title), h(".actions", actions)),
    body,
  );
}

export function empty(title, advice, action) {
  return h(".empty", h("strong", title), advice && h("p", advice), action);
}

export function notice(tone, ...content) {
  const symbol = { good: "done", info: "info" }[tone] ?? "warning";
  const role = tone === "bad" ? "alert" : "status";
  return h(".notice", { class: tone, role }, icon(symbol), h("div", content));
}

export function tile(label, value, detail) {
  return h(".tile", h(".tile-label", label), h(".tile-value", value), h(".tile-detail", detail));
}

/** `rows` are `[label, value]`; one without a value is left out. */
export function facts(rows) {
  const given = rows.filter((row) => row && row[1] != null && row[1] !== false && row[1] !== "");
  return h(
    "dl.facts",
    given.map(([label, value]) => h("div", h("dt", label), h("dd", [value]))),
  );
}

export function pairs(table) {
  const entries = Object.entries(table ?? {});
  const pair = ([name, value]) => h("code", muted(name, ": "), format.valueText(value));
  return entries.length ? badges(entries.map(pair)) : none();
}

/** `items` are `[address, label, isCurrent]`. */
export function tabs(items) {
  const tab = ([address, label, isCurrent]) =>
    h("a", { href: address, "aria-current": isCurrent ? "page" : null }, label);
  return h("nav.tabs", { "aria-label": "Sections" }, items.filter(Boolean).map(tab));
}

export function meter(label, share, tone) {
  const percent = Math.round(Math.min(Math.max(share, 0), 1) * 100);
  return h(
    ".meter",
    { role: "meter", class: tone, "aria-label": label, "aria-valuenow": percent },
    h("span", { style: { width: `${percent}%` } }),
  );
}

export function stateBadge(state) {
  return badge(state, { running: "good", blocked: "bad" }[state] ?? "warn");
}

export function searchBox(label, value, oninput, props = {}) {
  const handler = (event) => oninput(event.target.value);
  const named = { placeholder: label, "aria-label": label };
  return h(
    "label.search",
    icon("search"),
    h("input", {
      type: "search",
      spellcheck: "false",
      value,
      oninput: handler,
      ...named,
      ...props,
    }),
  );
}

export function download(name, content) {
  const address = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href: address, download: name }).click();
  URL.revokeObjectURL(address);
}
