import { exchangeId, href, readQuery, writeQuery } from "../core/address.js";
import { get, path } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { count, exchangeName } from "../core/format.js";
import { live } from "../core/live.js";
import { may, mayList, vhostsInView } from "../core/session.js";
import { drawMap } from "../map/drawing.js";
import { ROOM, buildGraph, nodeId, visibleNodes } from "../map/graph.js";
import { layOut } from "../map/layout.js";
import { fetchLinks } from "../map/links.js";
import { routeTracer } from "../map/tracer.js";
import { icon } from "../widgets/icons.js";
import {
  button,
  empty,
  heading,
  linkButton,
  muted,
  searchBox,
  vhostLabel,
} from "../widgets/parts.js";

const QUEUE_COLUMNS = [
  "name",
  "type",
  "exclusive",
  "arguments",
  "effective_policy_definition",
  "consumers",
  "messages",
  "messages_ready",
  "messages_unacknowledged",
  "status",
  "stuck_because",
  "unacknowledged_age",
  "message_stats.publish_details",
  "message_stats.deliver_get_details",
].join();
// With more consumers than this, they are counted and not named.
const MAX_NAMED_CONSUMERS = 500;
const MAX_ROOM = 300;
const MATCHES = 8;
const LEGEND = { binding: "Binding", alternate: "Alternate", dead: "Dead letters", link: "Link" };

async function fetchTopology(vhost) {
  const areMany = live.overview?.object_totals.consumers > MAX_NAMED_CONSUMERS;
  const [exchanges, queues, bindings, consumers, links] = await Promise.all([
    get(path`exchanges/${vhost}`),
    get(path`queues/${vhost}`, { columns: QUEUE_COLUMNS }),
    get(path`bindings/${vhost}`),
    areMany ? [] : get(path`consumers/${vhost}`, { columns: "queue,channel_details" }),
    fetchLinks(vhost),
  ]);
  return { exchanges, queues, bindings, consumers, links };
}

function mapOf(vhost) {
  const tracer = routeTracer(vhost);
  let { focus = "" } = readQuery();
  let topology, graph, viewport, drawn;
  let room = ROOM;
  let wanted = "";
  let pointed = null;

  async function load() {
    [topology] = await Promise.all([fetchTopology(vhost), tracer.load()]);
    graph = buildGraph(topology);
  }

  function focusOn(id) {
    [focus, wanted, room, pointed] = [id, "", ROOM, null];
    writeQuery({ focus });
  }

  function onPick(box) {
    const id = box.kind === "consumers" ? nodeId("queue", box.name) : box.id;
    focusOn(id === focus ? "" : id);
  }

  // Pointing at a node redraws too, and should not pay for a walk through 10,000 queues.
  function picture() {
    const trace = tracer.result();
    const inputs = [graph, trace, focus, room, viewport?.clientWidth ?? 0];
    if (drawn?.inputs.every((input, index) => input === inputs[index])) return drawn;
    for (const name of trace?.byName ?? []) {
      const queue = graph.nodes.get(nodeId("queue", name));
      if (queue) graph.hangOnDefault(queue);
    }
    const { visible, hiddenCount } = visibleNodes(graph, {
      focus: graph.nodes.get(focus),
      lit: trace?.lit ?? [],
      deadEnds: trace?.deadEnds,
      room,
    });
    drawn = { inputs, hiddenCount, layout: layOut(visible, inputs.at(-1)) };
    return drawn;
  }

  function finder() {
    const text = wanted.toLowerCase();
    const isMatch = ({ kind, name }) => kind !== "consumers" && name.toLowerCase().includes(text);
    const found = text
      ? [...graph.nodes.values()]
          .filter(isMatch)
          .sort((a, b) => a.name.length - b.name.length)
          .slice(0, MATCHES)
      : [];
    const onkeydown = (event) => event.key === "Enter" && found.length && focusOn(found[0].id);
    const match = ({ id, kind, name }) =>
      h(
        "button",
        { key: id, type: "button", class: kind, onclick: () => focusOn(id) },
        icon(kind),
        h("bdi", name),
      );
    return h(
      ".finder",
      searchBox("Find a queue or exchange", wanted, (typed) => (wanted = typed), { onkeydown }),
      text && h(".matches", found.length ? found.map(match) : muted("Nothing has such a name.")),
    );
  }

  function scope(hiddenCount) {
    const node = graph.nodes.get(focus);
    const isCut = hiddenCount > 0 && room < MAX_ROOM && drawn.layout.boxes.length >= room;
    const more = isCut && button("Show more", () => (room += ROOM), { tone: "small" });
    if (!node)
      return [
        muted(
          hiddenCount
            ? `${count(hiddenCount)} more are not shown. Pick a node to see its neighbours.`
            : "Pick a node to see only its neighbours.",
        ),
        more,
      ];
    const address = node.object?.address ?? href(`${node.kind}s`, vhost, exchangeId(node.name));
    return [
      h("span", muted("Around "), h("strong", h("bdi", exchangeName(node.name)))),
      node.object?.reason && h("small.reason", node.object.reason),
      node.object && linkButton(address, `Open ${node.object.noun ?? node.kind}`),
      node.object &&
        node.kind === "queue" &&
        !node.object.exclusive &&
        may("read", vhost, node.name) &&
        linkButton(`${address}/messages`, "Messages"),
      more,
      button("Whole map", () => focusOn(""), { tone: "small" }),
    ];
  }

  function render() {
    const { layout, hiddenCount } = picture();
    const title = heading("Map", { about: vhostLabel(vhost) });
    if (!layout.boxes.length) {
      const advice =
        "Add a queue and bind it to an exchange, and the path between them appears here.";
      return [
        title,
        h(".card", empty("Nothing to map yet", advice, linkButton(href("queues"), "Go to queues"))),
      ];
    }
    const mounted = (element) => {
      viewport = element;
      redraw();
    };
    const entrances = layout.boxes.filter(({ kind, object }) => kind === "exchange" && object);
    const suggested =
      entrances.find(({ id }) => id === focus) ??
      entrances.toSorted((a, b) => b.out.length - a.out.length)[0];
    const onPoint = (id) => (pointed = id);
    return [
      title,
      h(
        ".card.map",
        tracer.render(topology.exchanges, suggested?.name),
        h(
          ".toolbar",
          finder(),
          h(".scope", scope(hiddenCount)),
          h(
            "ul.map-legend",
            Object.entries(LEGEND).map(([kind, label]) => h("li", { class: kind }, label)),
          ),
        ),
        h(
          ".viewport",
          { mounted },
          drawMap(layout, { trace: tracer.result(), focus, pointed, onPoint, onPick }),
        ),
      ),
    ];
  }

  return { vhost, load, render };
}

/** Without a name in the address, it follows the choice in the sidebar. */
export function map(named) {
  let shown = null;
  const advice = "Ask an administrator for permissions in a virtual host.";
  return {
    title: "Map",
    queryNamesObjects: true,
    async load() {
      const vhost = named ?? vhostsInView().find(mayList);
      const next = shown?.vhost === vhost ? shown : vhost && mapOf(vhost);
      await next?.load();
      shown = next;
    },
    render: () =>
      shown?.render() ?? [heading("Map"), h(".card", empty("No virtual host to map", advice))],
  };
}
