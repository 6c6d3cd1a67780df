import { href } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, duration, perSecond, plural, rateOf } from "../core/format.js";
import { withHistory } from "../core/history.js";
import { hasTag, inVhost, mayList, mixesVhosts, session } from "../core/session.js";
import { FLOW, depthChart, rateChart } from "../widgets/chart.js";
import {
  aside,
  badge,
  card,
  code,
  empty,
  facts,
  heading,
  link,
  linkButton,
  meter,
  muted,
  number,
  queueLink,
  rate,
  tile,
  vhostLabel,
} from "../widgets/parts.js";
import { queueStatus, stuckThings } from "../widgets/status.js";
import { table } from "../widgets/table.js";
import { lossCard } from "../widgets/traffic.js";
import { emptyUnlessUnlisted, unlistedNotice } from "../widgets/unlisted.js";

const DEEPEST = { page: 1, page_size: 6, sort: "messages", sort_reverse: true };

// What a broker that runs in memory reports as free.
const NO_DISK = 2 ** 50;

function gauge(label, text, share, isAlarmed) {
  const tone = isAlarmed ? "bad" : share > 0.8 && "warn";
  return h(
    ".gauge",
    h("div", h("span", label, " ", isAlarmed && badge("alarm", "bad")), muted(text)),
    meter(label, share, tone),
  );
}

function resources(node) {
  const { mem_used, mem_limit, disk_free, disk_free_limit, fd_used, fd_total } = node;
  const disk = `${bytes(disk_free)} free, alarm under ${bytes(disk_free_limit)}`;
  return [
    gauge(
      "Memory",
      `${bytes(mem_used)} of ${bytes(mem_limit)}`,
      mem_used / mem_limit,
      node.mem_alarm,
    ),
    disk_free < NO_DISK && gauge("Disk", disk, disk_free_limit / disk_free, node.disk_free_alarm),
    gauge("Open files", `${count(fd_used)} of ${count(fd_total)}`, fd_used / fd_total),
  ];
}

function brokerCard(summary, node) {
  const listeners = (summary.listeners ?? []).map(({ protocol, ip_address: host, port }) =>
    h("div", code(`${host.includes(":") ? `[${host}]` : host}:${port}`), aside(protocol)),
  );
  return card("Broker", [
    node && h(".gauges", resources(node)),
    facts([
      [
        "Version",
        [
          `Leveret ${summary.leveret_version}`,
          aside(`for clients of RabbitMQ ${summary.rabbitmq_version}`),
        ],
      ],
      ["Name", summary.cluster_name],
      ["Running for", node && duration(node.uptime)],
      ["Listening on", listeners.length > 0 && listeners],
    ]),
  ]);
}

function clusterCard(nodes) {
  const role = (node) =>
    node.running ? badge(node.role, node.role === "leader" && "good") : badge("down", "bad");
  const lag = ({ role, running, lag_seconds, lag_bytes }) =>
    role === "standby" && running && `${lag_seconds.toFixed(1)} s, ${bytes(lag_bytes)}`;
  const columns = [
    { label: "Node", cell: (node) => node.name },
    {
      label: "Role",
      cell: (node) => [role(node), " ", node.problem && badge(node.problem.split(/[:(]/)[0], "bad")],
    },
    { label: "Behind by", numeric: true, cell: lag },
    { label: "Version", minor: true, cell: (node) => node.leveret_version },
  ];
  return card("Cluster", table(columns, nodes));
}

function deepestCard(queues) {
  const columns = [
    {
      label: "Queue",
      cell: (q) => [queueLink(q.vhost, q.name), mixesVhosts() && muted(` in ${q.vhost}`)],
    },
    { label: "Status", cell: queueStatus },
    { label: "Messages", numeric: true, cell: (q) => number(q.messages) },
    { label: "In", numeric: true, minor: true, cell: (q) => rate(rateOf(q, "publish")) },
  ];
  const advice = "Declare one from a client, or add one here and publish a message to it.";
  const none = empty("No queues yet", advice, linkButton(href("queues"), "Go to queues"));
  return queues.length
    ? card("Deepest queues", table(columns, queues), link(href("queues"), "All queues"))
    : card("Deepest queues", emptyUnlessUnlisted("queues", none));
}

export function overview() {
  let summary, nodes, deepest, stuck;

  async function load() {
    const isListed = !session.vhost || mayList(session.vhost);
    const [totals, queues, members, trouble] = await Promise.all([
      get(inVhost("overview"), withHistory()),
      isListed ? get(inVhost("queues"), DEEPEST) : { items: [] },
      hasTag("monitoring") ? get("nodes") : [],
      isListed ? get(inVhost("stuck")) : get("stuck", { columns: "cluster" }),
    ]);
    [summary, nodes, deepest, stuck] = [totals, members, queues.items, trouble];
  }

  function render() {
    const { queue_totals: depth, object_totals: totals } = summary;
    const flow = (name) => perSecond(rateOf(summary, name));
    const lost = rateOf(summary, "drop_unroutable") + rateOf(summary, "return_unroutable");
    const unroutable = lost
      ? link(href("unroutable"), `${perSecond(lost)} unroutable`)
      : `${flow("confirm")} confirmed`;
    // Only a monitor's totals count other users' clients.
    const whose = hasTag("monitoring") ? "" : " of yours";
    return [
      heading("Overview", {
        about: session.vhost && vhostLabel(session.vhost),
        actions: linkButton(href("map"), "Open the map", "map"),
      }),
      stuckThings(stuck),
      unlistedNotice("queues"),
      h(
        ".tiles",
        tile(
          "Ready",
          count(depth.messages_ready),
          link(href("queues"), `in ${plural(totals.queues, "queue")}`),
        ),
        tile(
          "Unacked",
          count(depth.messages_unacknowledged),
          link(href("consumers"), `with ${plural(totals.consumers, "consumer")}${whose}`),
        ),
        tile("Published", flow("publish"), unroutable),
        tile("Delivered", flow("deliver_get"), `${flow("ack")} acked`),
        tile(
          "Connections",
          count(totals.connections),
          link(href("channels"), plural(totals.channels, "channel")),
        ),
      ),
      h(".columns", depthChart(depth), rateChart(summary, FLOW)),
      h(".columns", deepestCard(deepest), brokerCard(summary, nodes[0])),
      nodes.length > 1 && clusterCard(nodes),
      lossCard(summary),
    ];
  }

  return { title: "Overview", load, render };
}
