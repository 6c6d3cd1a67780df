import { href, mapHref, traceHref } from "../core/address.js";
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, perSecond, plural, rateOf } from "../core/format.js";
import { withHistory } from "../core/history.js";
import { may } from "../core/session.js";
import { messageBrowser } from "../messages/browser.js";
import { openPublish } from "../messages/publish.js";
import { keptActions, queueActions, retryActions } from "../messages/transfers.js";
import { bindingList, openBind } from "../widgets/bindings.js";
import { FLOW, depthChart, rateChart } from "../widgets/chart.js";
import { featureBadges, hasRetries, settingRows } from "../widgets/features.js";
import {
  button,
  card,
  connectionLink,
  empty,
  facts,
  heading,
  linkButton,
  moment,
  muted,
  notice,
  tabs,
  tile,
  vhostLabel,
} from "../widgets/parts.js";
import { headAge, hintsOf, queueStatus } from "../widgets/status.js";
import { lossCard, publisherList, publishersOf } from "../widgets/traffic.js";
import { noPermissionNotice } from "../widgets/unlisted.js";
import { consumerList } from "./consumers.js";
import { groupList } from "./groups.js";
import { droppedBrowser } from "./dropped.js";
import { changeArguments, destroy, pause, purge, resume } from "./queue-forms.js";

// The tabs that list messages, by their name in the address and in the API.
const LISTS = new Map([
  [
    "messages",
    {
      actions: queueActions,
      absent: "No ready messages",
      advice:
        "Publish one to see it here. Messages that consumers hold unacknowledged are not listed.",
    },
  ],
  [
    "retries",
    {
      actions: retryActions,
      absent: "No message waits for a retry",
      advice: "With retry delays, a message that a consumer requeues waits here until it is due.",
    },
  ],
  [
    "dead-letters",
    {
      actions: keptActions,
      absent: "No dead letters are kept",
      advice: "With the at-least-once strategy, one waits here until a queue takes it.",
    },
  ],
]);
const EXCLUSIVE =
  "This queue is exclusive. Only the connection that owns it can change, purge or delete it.";

export function queue(vhost, name, tab) {
  const address = href("queues", vhost, name);
  const target = () => path`queues/${vhost}/${name}`;
  const consumers = consumerList({ inner: true, omit: "Queue" });
  const publishers = publisherList();
  const bindingRows = bindingList(
    "source",
    "Bind it to an exchange to receive that exchange's messages.",
  );
  const listed = LISTS.get(tab);
  const browser =
    listed &&
    messageBrowser({
      vhost,
      source: () => `${target()}/${tab}`,
      actions: (pick) =>
        isStream() ? muted("Messages cannot be taken out of a stream.") : listed.actions(queue, pick),
      isStream: () => isStream(),
      whenEmpty: () => empty(listed.absent, listed.advice),
    });
  const others = new Map([
    ["groups", () => groupList(vhost, name)],
    ["dropped", () => droppedBrowser({ vhost, kind: "queue", name })],
  ]);
  const section = others.get(tab)?.() ?? browser;
  let queue, bindings;

  const isStream = () => queue.type === "stream";
  const mayUse = (right) => !queue.exclusive && may(right, vhost, name);

  async function load() {
    [queue, bindings] = await Promise.all([
      get(target(), section ? {} : withHistory()),
      section ? section.load() : get(`${target()}/bindings`),
    ]);
  }

  function details() {
    const owner = queue.owner_pid_details;
    const rows = [
      ["Type", queue.type],
      ["Offsets", isStream() && `from ${queue.first_offset}, next ${queue.next_offset}`],
      ["Paused", queue.paused_at && moment(queue.paused_at)],
      ["Exclusive to", owner && connectionLink(owner)],
      ...settingRows(queue),
    ];
    const flow = (stat) => perSecond(rateOf(queue, stat));
    const bind = () => openBind({ vhost, destination_type: "queue", destination: name });
    return [
      h(
        ".tiles",
        tile(isStream() ? "Stored" : "Ready", count(queue.messages_ready), bytes(queue.message_bytes_ready)),
        tile("Oldest", headAge(queue), isStream() ? "since it was stored" : "waiting at the head"),
        tile(
          "Unacked",
          count(queue.messages_unacknowledged),
          `with ${plural(queue.consumers, "consumer")}`,
        ),
        hasRetries(queue) &&
          tile(
            "Retrying",
            count(queue.messages_retrying),
            queue.next_retry_at ? ["next ", moment(queue.next_retry_at)] : "none is waiting",
          ),
        tile(
          "In",
          flow("publish"),
          `${count(queue.message_stats?.publish)} since the broker started`,
        ),
        tile("Delivered", flow("deliver_get"), `${flow("ack")} acked`),
      ),
      h(".columns", depthChart(queue), rateChart(queue, FLOW)),
      card("Consumers", consumers.render(queue.consumer_details)),
      h(".columns", card("Publishers", publishers.render(publishersOf(queue))), lossCard(queue)),
      h(
        ".columns",
        card(
          "Bindings",
          bindingRows.render(bindings),
          mayUse("write") && button("Add a binding", bind, { tone: "small" }),
        ),
        card(
          "Settings",
          facts(rows),
          mayUse("configure") && button("Change", () => changeArguments(queue), { tone: "small" }),
        ),
      ),
    ];
  }

  function render() {
    const actions = [
      linkButton(mapHref(vhost, { focus: `queue:${name}` }), "Show on the map", "map"),
      may("read", vhost, name) && linkButton(traceHref(vhost, { queue: name }), "Trace", "trace"),
      mayUse("configure") &&
        !isStream() &&
        (queue.paused_at
          ? button("Resume", () => resume(queue), { symbol: "play" })
          : button("Pause", () => pause(queue), { symbol: "pause" })),
      mayUse("read") && !isStream() && button("Purge", () => purge(queue), { tone: "risky" }),
      mayUse("configure") && button("Delete", () => destroy(queue), { tone: "risky" }),
      may("write", vhost, "") &&
        button("Publish", () => openPublish({ vhost, queue: name }), {
          tone: "primary",
          symbol: "send",
        }),
    ];
    const listTab = (id, label, total) =>
      queue.browsable &&
      may("read", vhost, name) && [
        `${address}/${id}`,
        [`${label} `, h("span.total", count(total))],
        tab === id,
      ];
    const keeps = queue.messages_kept > 0 || tab === "dead-letters";
    return [
      heading(name, {
        parent: ["queues", "Queues"],
        about: [vhostLabel(vhost), queueStatus(queue), featureBadges(queue)],
        actions,
      }),
      tabs([
        [address, "Details", !section],
        listTab("messages", "Messages", queue.messages_ready),
        hasRetries(queue) && listTab("retries", "Retries", queue.messages_retrying),
        "groups" in queue && listTab("groups", "Groups", queue.groups),
        keeps && listTab("dead-letters", "Kept dead letters", queue.messages_kept),
        (queue.messages_set_aside > 0 || tab === "dropped") &&
          listTab("dropped", "Dropped", queue.messages_set_aside),
      ]),
      noPermissionNotice(vhost),
      queue.exclusive && notice("info", EXCLUSIVE),
      section ? section.render() : [hintsOf(queue), details()],
    ];
  }

  return { title: name, load, render };
}
