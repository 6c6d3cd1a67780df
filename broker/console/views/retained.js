// MQTT's retained messages in one virtual host, by topic, beside a reader.

import { readQuery, writeQuery } from "../core/address.js";
import { get, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, plural, withStraysShown } from "../core/format.js";
import { refresh } from "../core/live.js";
import { permissionIn, vhostsInView } from "../core/session.js";
import { preview } from "../messages/body.js";
import { messageReader } from "../messages/reader.js";
import { confirmAction } from "../widgets/dialog.js";
import { badge, button, empty, moment, notice, searchBox } from "../widgets/parts.js";

const PAGE = { count: 25, truncate: 20_000 };

export function retainedMessages() {
  let { filter = "" } = readQuery();
  let afters = [""]; // The last topic before each page so far.
  let vhost, page, flaw, reader;

  const source = () => path`mqtt/retained/${vhost}`;
  const idOf = (message) => `${message.topic}-${message.published_at}`;

  function read(message) {
    const fetchWhole = async () => {
      const query = { filter: message.topic, truncate: message.payload_bytes };
      const [whole] = (await get(source(), query)).items;
      if (!whole || idOf(whole) !== idOf(message)) throw new Error("It is no longer retained.");
      return { ...whole, id: idOf(whole), stored_at: whole.published_at };
    };
    const shown = message && { ...message, id: idOf(message), stored_at: message.published_at };
    reader = shown && { ...messageReader(vhost, shown, fetchWhole), topic: shown.topic };
  }

  async function load() {
    const usable = vhostsInView().filter(permissionIn);
    vhost = usable.length === 1 && usable[0];
    if (!vhost) return;
    try {
      [page, flaw] = [await get(source(), { ...PAGE, filter, after: afters.at(-1) }), null];
    } catch (error) {
      if (error.status !== 400) throw error;
      [page, flaw] = [{ ...page, items: [], next_after: null }, error.message];
    }
    const open = page.items.find(({ topic }) => topic === reader?.topic) ?? page.items[0];
    if (!open || idOf(open) !== reader?.id) read(open);
  }

  function show(pages, text = filter) {
    [afters, filter] = [pages, text];
    writeQuery({ filter });
    return refresh();
  }

  function destroy(topics) {
    const hasWildcards = /[+#]/.test(topics);
    confirmAction({
      title: `Delete ${hasWildcards ? "all that match " : ""}${withStraysShown(topics)}?`,
      vhost,
      text: `New subscribers will not get ${hasWildcards ? "these messages, on any page" : "this message"}. This cannot be undone.`,
      action: "Delete",
      async submit() {
        const { deleted } = await remove(`${source()}?${new URLSearchParams({ filter: topics })}`);
        return `Deleted ${plural(deleted, "retained message")}.`;
      },
    });
  }

  function row(message) {
    const isOpen = reader?.topic === message.topic;
    return h(
      "li",
      { key: message.topic, class: isOpen && "open" },
      h(
        "button",
        { type: "button", onclick: () => read(message), "aria-current": isOpen },
        h(
          "span.summary",
          h("bdi.key", message.topic),
          badge(`QoS ${message.qos}`),
          h("span.when", moment(message.published_at)),
        ),
        h("span.preview", preview(message)),
      ),
    );
  }

  function deleteButtons() {
    const risky = (label, topics) => button(label, () => destroy(topics), { tone: "small risky" });
    return (
      permissionIn(vhost).write &&
      h(
        ".selection",
        h(".actions", /[+#]/.test(filter) && risky("Delete all that match…", filter), risky("Delete this one…", reader.topic)),
      )
    );
  }

  function render() {
    if (!vhost) {
      const advice = "Pick one in the menu in which you have permissions.";
      return h(".card", empty("Each virtual host has its own retained messages", advice));
    }
    const { items, next_after: next, total_count: total, total_bytes: size } = page;
    const turn = (label, pages, disabled) =>
      button(label, () => show(pages), { tone: "small", disabled });
    return h(
      ".card.browser",
      h(
        ".toolbar",
        searchBox("Topic, with + and #", filter, (text) => show([""], text)),
        h("span.tally", total != null && `${plural(total, "message")} in all, ${bytes(size)}`),
        (afters.length > 1 || next !== null) && [
          turn("Previous", afters.slice(0, -1), afters.length === 1),
          turn("Next", afters.at(-1) === next ? afters : [...afters, next], next === null),
        ],
      ),
      flaw && notice("bad", flaw),
      items.length
        ? [
            deleteButtons(),
            h(".panes", h("ol.messages", { "aria-label": "Messages" }, items.map(row)), reader.render()),
          ]
        : !flaw && empty(filter ? "No topic matches" : "No retained messages"),
    );
  }

  return { load, render };
}
