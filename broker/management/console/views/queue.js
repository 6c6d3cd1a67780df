import { go, href, mapHref } from "../core/address.js";
import { get, patch, path, remove } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, perSecond, plural, rateOf } from "../core/format.js";
import { record } from "../core/history.js";
import { may } from "../core/session.js";
import { CHANGEABLE_ARGUMENTS, settingOf } from "../core/settings.js";
import { messageBrowser } from "../messages/browser.js";
import { openPublish } from "../messages/publish.js";
import { queueActions } from "../messages/transfers.js";
import { bindingList, openBind } from "../widgets/bindings.js";
import { FLOW, depthChart, rateChart } from "../widgets/chart.js";
import { confirmAction, openForm } from "../widgets/dialog.js";
import { featureBadges, settingRows } from "../widgets/features.js";
import { pairEditor } from "../widgets/pair-editor.js";
import {
  button,
  card,
  empty,
  facts,
  heading,
  linkButton,
  notice,
  objectLink,
  tabs,
  tile,
  vhostLabel,
} from "../widgets/parts.js";
import { consumerList } from "./consumers.js";

const target = ({ vhost, name }) => path`queues/${vhost}/${name}`;

function purge(queue) {
  confirmAction({
    title: `Purge ${queue.name}?`,
    text: `This discards every ready message (${count(queue.messages_ready)} now), and cannot be undone.`,
    action: "Purge",
    async submit() {
      await remove(`${target(queue)}/contents`);
      return `Queue '${queue.name}' purged.`;
    },
  });
}

function destroy(queue) {
  const contents = `${plural(queue.messages, "message")} and ${plural(queue.consumers, "consumer")}`;
  confirmAction({
    title: `Delete ${queue.name}?`,
    text: `It has ${contents}. Its messages and bindings go with it, and this cannot be undone.`,
    action: "Delete queue",
    async submit() {
      await remove(target(queue));
      go(href("queues"));
      return `Queue '${queue.name}' deleted.`;
    },
  });
}

function changeArguments(queue) {
  const before = Object.entries(queue.arguments).filter(([name]) =>
    settingOf(CHANGEABLE_ARGUMENTS, name),
  );
  const args = pairEditor("Arguments", {
    known: CHANGEABLE_ARGUMENTS,
    initial: Object.fromEntries(before),
    other: null,
  });
  const caution =
    "The messages stay, under the new rules: a lower limit or TTL can drop some at once. " +
    "A client that declares this queue with the old arguments will be refused.";
  openForm({
    title: `Change ${queue.name}`,
    action: "Save",
    body: () => [
      args.render((name) => name !== "x-delivery-limit" || queue.type === "quorum"),
      notice("warn", caution),
    ],
    async submit() {
      const removed = Object.fromEntries(before.map(([name]) => [name, null]));
      await patch(`${target(queue)}/arguments`, { ...removed, ...args.value() });
      return "Arguments changed.";
    },
  });
}

export function queue(vhost, name, tab) {
  const address = href("queues", vhost, name);
  const isBrowsing = tab === "messages";
  const consumers = consumerList({ inner: true, omit: "Queue" });
  const bindingRows = bindingList(
    "source",
    "Bind it to an exchange to receive that exchange's messages.",
  );
  const browser = messageBrowser({
    vhost,
    source: () => `${target({ vhost, name })}/messages`,
    actions: queueActions(vhost, name),
    whenEmpty: () =>
      empty(
        "No ready messages",
        "Publish one to see it here. Messages that consumers hold unacknowledged are not listed.",
      ),
  });
  let queue, bindings;

  async function load() {
    const own = target({ vhost, name });
    [queue, bindings] = await Promise.all([
      get(own),
      isBrowsing ? browser.load() : get(`${own}/bindings`),
    ]);
    record(address, queue);
  }

  function details() {
    const owner = queue.owner_pid_details?.name;
    const rows = [
      ["Type", queue.type],
      ["Exclusive to", owner && objectLink("connections", owner)],
      ...settingRows(queue),
    ];
    const flow = (stat) => perSecond(rateOf(queue, stat));
    const bind = () => openBind({ vhost, destination_type: "queue", destination: name });
    return [
      h(
        ".tiles",
        tile("Ready", count(queue.messages_ready), bytes(queue.message_bytes_ready)),
        tile(
          "Unacked",
          count(queue.messages_unacknowledged),
          `with ${plural(queue.consumers, "consumer")}`,
        ),
        tile(
          "In",
          flow("publish"),
          `${count(queue.message_stats?.publish)} since the broker started`,
        ),
        tile("Delivered", flow("deliver_get"), `${flow("ack")} acked`),
      ),
      h(".columns", depthChart(address), rateChart(address, FLOW)),
      card("Consumers", consumers.render(queue.consumer_details)),
      h(
        ".columns",
        card(
          "Bindings",
          bindingRows.render(bindings),
          may("write", vhost, name) && button("Add a binding", bind, { tone: "small" }),
        ),
        card(
          "Settings",
          facts(rows),
          may("configure", vhost, name) &&
            button("Change", () => changeArguments(queue), { tone: "small" }),
        ),
      ),
    ];
  }

  function render() {
    const actions = [
      linkButton(mapHref(vhost, { focus: `queue:${name}` }), "Show on the map", "map"),
      may("read", vhost, name) && button("Purge", () => purge(queue), { tone: "risky" }),
      may("configure", vhost, name) && button("Delete", () => destroy(queue), { tone: "risky" }),
      may("write", vhost, "") &&
        button("Publish", () => openPublish({ vhost, queue: name }), {
          tone: "primary",
          symbol: "send",
        }),
    ];
    const messages = ["Messages ", h("span.total", count(queue.messages_ready))];
    return [
      heading(name, {
        parent: ["queues", "Queues"],
        about: [vhostLabel(vhost), featureBadges(queue)],
        actions,
      }),
      tabs([
        [address, "Details", !isBrowsing],
        ...(may("read", vhost, name) ? [[`${address}/messages`, messages, isBrowsing]] : []),
      ]),
      isBrowsing
        ? browser.render()
        : [queue.hints.map(({ text }) => notice("warn", text)), details()],
    ];
  }

  return { title: name, load, render };
}
