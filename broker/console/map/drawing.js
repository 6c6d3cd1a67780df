// Draws a laid-out map: edges in SVG, under nodes and labels in HTML, which can cut text short.

import { h } from "../core/dom.js";
import { compact, count, exchangeName, perSecond, plural, rateOf } from "../core/format.js";
import { icon } from "../widgets/icons.js";
import { statusText } from "../widgets/status.js";

const TONES = ["binding", "alternate", "dead", "consumer", "link", "lit"];

const px = (sizes) =>
  Object.fromEntries(Object.entries(sizes).map(([name, size]) => [name, `${size}px`]));
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const flow = (object, name) => rateOf(object, name) > 0 && perSecond(rateOf(object, name));

function describe({ kind, name, object, node, out }) {
  const title = kind === "exchange" ? exchangeName(name) : name;
  if (!object) return { title, detail: "does not exist", tone: "missing" };
  if (kind === "link") {
    const { noun, state, tone, beyond, reason } = object;
    return { title, detail: joined(tone === "good" ? noun : state, beyond), tone, reason };
  }
  if (kind === "consumers") {
    const [clients, size] = [[...object.clients].join(", "), plural(object.consumers, "consumer")];
    return {
      title: clients || size,
      detail: joined(clients && size, flow(object, "deliver_get")) || "idle",
    };
  }
  if (kind === "exchange") {
    const hidden = node.out.length - out.length;
    const type = object.type.replace(/^x-(message-)?|-message$/g, "");
    const held = object.messages_delayed > 0 && `${compact(object.messages_delayed)} held`;
    return {
      title,
      detail: joined(type, held, flow(object, "publish_in")),
      figure: hidden > 0 && `+${compact(hidden)}`,
      meaning: `${count(hidden)} more not shown`,
    };
  }
  const { messages_ready: ready, messages_unacknowledged: unacked } = object;
  const isStuck = Boolean(object.stuck_because);
  return {
    title,
    detail:
      joined(
        flow(object, "publish"),
        unacked > 0 && !isStuck && `${compact(unacked)} unacked`,
        isStuck && statusText(object),
      ) || statusText(object),
    figure: compact(ready),
    meaning: `${count(ready)} ready`,
    tone: isStuck ? "stuck" : ready > 0 && "holding",
  };
}

// The broker counts per exchange and per queue, so an edge is busy when both of its ends are.
function isBusy({ kind, from, to }) {
  if (!from.object || !to.object || kind === "dead" || kind === "link") return false;
  if (kind === "consumer") return rateOf(from.object, "deliver_get") > 0;
  return (
    rateOf(from.object, "publish_out") > 0 &&
    rateOf(to.object, to.kind === "queue" ? "publish" : "publish_in") > 0
  );
}

function arrowhead(tone) {
  const size = {
    viewBox: "0 0 8 8",
    markerWidth: 8,
    markerHeight: 8,
    markerUnits: "userSpaceOnUse",
  };
  return h(
    "marker",
    { id: `arrow-${tone}`, class: tone, refX: 7.5, refY: 4, orient: "auto", ...size },
    h("path", { d: "M0 0.5L8 4L0 7.5z" }),
  );
}

/** `trace` is null, or has the `lit` ids and the `labels` that matched. */
export function drawMap(
  { boxes, edges, width, height, zoom },
  { trace, focus, pointed, onPoint, onPick },
) {
  const isLit = (item) => Boolean(trace?.lit.has(item.id));
  const touches = (edge) => edge.from.id === pointed || edge.to.id === pointed;
  const emphasis = (edge) => [edge.kind, isLit(edge) && "lit", touches(edge) && "near"];

  const line = (edge) =>
    h(
      "g.edge",
      { key: edge.id, class: emphasis(edge) },
      h("path", { d: edge.path, "marker-end": `url(#arrow-${isLit(edge) ? "lit" : edge.kind})` }),
      isBusy(edge) && h("path.traffic", { d: edge.path }),
    );

  const label = (edge) => {
    const labels = trace?.labels.get(edge.id) ?? edge.labels;
    const place = px({
      right: width - edge.to.x + 12,
      top: edge.endY,
      "max-width": (edge.labelRoom ?? 90) - 12,
    });
    const text = labels.slice(0, 20);
    return (
      labels.some(Boolean) &&
      h(
        "span.edge-label",
        { key: edge.id, class: emphasis(edge), style: place, title: text.join("\n") },
        text.join(", "),
      )
    );
  };

  const node = (box) => {
    const { title, detail, figure, meaning, tone, reason } = describe(box);
    const point = (id) => () => onPoint(id);
    return h(
      "button.node",
      {
        key: box.id,
        type: "button",
        title: joined(title, reason),
        class: [box.kind, tone, isLit(box) && "lit", trace?.deadEnds.has(box.id) && "dead-end"],
        style: px({
          left: box.x,
          top: box.y - box.height / 2,
          width: box.width,
          height: box.height,
        }),
        "aria-label": joined(
          `${box.kind} ${title}`,
          detail,
          figure && meaning,
          isLit(box) && "on the path",
        ),
        "aria-pressed": box.id === focus,
        onclick: () => onPick(box),
        onpointerenter: point(box.id),
        onpointerleave: point(null),
        onfocus: point(box.id),
        onblur: point(null),
      },
      icon(box.kind === "consumers" ? "consumer" : box.kind),
      h(
        "span.node-text",
        h("strong", h("bdi", title)),
        figure && h("span.figure", { title: meaning }, figure),
        h("small", detail),
      ),
    );
  };

  return h(
    ".canvas",
    { class: trace && "tracing", style: { ...px({ width, height }), zoom } },
    h(
      "svg",
      { width, height, "aria-hidden": true },
      h("defs", TONES.map(arrowhead)),
      edges.toSorted((a, b) => isLit(a) - isLit(b)).map(line),
    ),
    edges.map(label),
    boxes.map(node),
  );
}
