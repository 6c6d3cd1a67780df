// Places nodes in columns: exchanges by their distance from a publisher, then queues, then
// consumers. Rows come from a walk down the bindings, so that a tree's edges never cross. A shovel
// or a federation link has no column of its own, and its `place` says with whom it stands.

const NODE_HEIGHT = 50;
const ROW_GAP = 12;
const GROUP_GAP = 14;
const PORT_GAP = 19;
const MARGIN = 20;
// A map that is too wide shrinks this far, and then scrolls.
const MIN_ZOOM = 0.75;
const NODE_WIDTHS = { exchange: 180, queue: 196, consumers: 164 };
const LINK_WIDTH = 250;
const MAX_NODE_WIDTH = 340;
// The least and the most room to the left of a column. Labels are drawn there.
const GAPS = { exchange: [104, 170], queue: [150, 330], consumers: [36, 80] };

const collator = new Intl.Collator(undefined, { numeric: true });
// The default exchange goes last, since it is only a home for the queues without bindings.
const byName = (a, b) => !a.name - !b.name || collator.compare(a.name, b.name);

// From a link that stands with the consumers, to a queue or an exchange on its left.
const goesBack = (edge) => edge.from.place === "consumers";

function assignRows(boxes) {
  let bottom = MARGIN;
  const finished = [];
  const seen = new Set();
  const forward = (edge) => edge.kind !== "dead" && !goesBack(edge);

  function visit(box) {
    seen.add(box);
    const children = [];
    // Consumers need a row of their own only beside a link.
    const hasLinks = box.out.some(({ kind }) => kind === "link");
    const next = box.out
      .filter((edge) => forward(edge) && (hasLinks || edge.kind !== "consumer"))
      .map(({ to }) => to);
    next.sort((a, b) => (a.kind === "exchange") - (b.kind === "exchange") || byName(a, b));
    const top = bottom;
    for (const child of next) {
      if (seen.has(child)) continue;
      visit(child);
      children.push(child);
    }
    const middle = children.length ? (children[0].y + children.at(-1).y) / 2 : 0;
    box.y = Math.max(middle, top + box.height / 2);
    bottom = Math.max(bottom, box.y + box.height / 2 + ROW_GAP);
    finished.push(box);
  }

  const takesDeadLetters = (box) => box.into.some((edge) => !forward(edge));
  const rank = (box) =>
    box.kind === "queue" ? 3 : box.into.some(forward) ? 2 : takesDeadLetters(box) ? 1 : 0;
  const roots = boxes
    .filter(({ place }) => place !== "consumers")
    .sort((a, b) => rank(a) - rank(b) || byName(a, b));
  for (const root of roots) {
    if (seen.has(root)) continue;
    visit(root);
    bottom += GROUP_GAP;
  }
  for (const box of boxes) if (!seen.has(box)) box.y = box.into[0].from.y;
  return { order: finished.reverse(), height: bottom - ROW_GAP - GROUP_GAP + MARGIN };
}

/** In this order, only an edge that closes a circle points backwards. */
function assignColumns(boxes, order) {
  const exchanges = order.filter(({ place }) => place === "exchange");
  for (const box of exchanges) {
    const before = box.into.filter(
      ({ from }) => from.place === "exchange" && from.column !== undefined,
    );
    box.column = Math.max(-1, ...before.map(({ from }) => from.column)) + 1;
  }
  const kinds = Array(Math.max(-1, ...exchanges.map(({ column }) => column)) + 1).fill("exchange");
  // An exchange that only takes dead letters is no entrance, so it goes next to the queues.
  for (const box of exchanges) {
    const isOnlyForDead = box.into.length > 0 && box.into.every(({ kind }) => kind === "dead");
    if (isOnlyForDead && box.out.every(({ to }) => to.kind === "queue"))
      box.column = kinds.length - 1;
  }
  for (const kind of ["queue", "consumers"]) {
    const members = boxes.filter((box) => box.place === kind);
    for (const box of members) box.column = kinds.length;
    if (members.length) kinds.push(kind);
  }
  return kinds;
}

const widthFor = ({ kind, name }) => (kind === "link" ? LINK_WIDTH : 90 + 7 * name.length);

/** Long names get the spare width first, and the gaps get what is left. */
function assignX(boxes, kinds, available) {
  const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
  const turnsBack = boxes.some((box) => box.out.some(goesBack));
  const gapBefore = (kind) => (kind === "consumers" && turnsBack ? GAPS.exchange : GAPS[kind]);
  const gaps = kinds.map((kind, column) => (column ? gapBefore(kind) : [0, 0]));
  const widths = kinds.map((kind, column) => {
    const named = boxes.filter((box) => box.column === column && box.kind !== "consumers");
    const wanted = Math.max(NODE_WIDTHS[kind], ...named.map(widthFor));
    return [NODE_WIDTHS[kind], Math.min(wanted, MAX_NODE_WIDTH)];
  });
  const least = 2 * MARGIN + sum([...widths, ...gaps].map(([low]) => low));
  let spare = Math.max(available - least, 0);
  const [givenWidths, givenGaps] = [widths, gaps].map((ranges) => {
    const slack = sum(ranges.map(([low, high]) => high - low));
    const share = slack && Math.min(spare / slack, 1);
    spare -= share * slack;
    return ranges.map(([low, high]) => Math.floor(low + share * (high - low)));
  });
  let x = MARGIN + Math.floor(spare / 2);
  const columns = givenWidths.map((width, column) => {
    x += givenGaps[column] + width;
    return { x: x - width, width, gap: givenGaps[column] };
  });
  for (const box of boxes) Object.assign(box, columns[box.column]);
  return { columns, width: Math.max(least, available) };
}

// Dead letters leave a queue on its left, back towards the exchanges.
const leftPorts = (box) => [
  ...box.into.filter((edge) => !goesBack(edge) && (edge.kind !== "dead" || box.kind === "queue")),
  ...box.out.filter((edge) => edge.kind === "dead" || goesBack(edge)),
];

function assignPorts(box) {
  const other = (edge) => (edge.to === box ? edge.from : edge.to);
  const ports = leftPorts(box).sort((a, b) => other(a).y - other(b).y);
  ports.forEach((edge, index) => {
    edge[edge.to === box ? "endY" : "startY"] = box.y + (index - (ports.length - 1) / 2) * PORT_GAP;
  });
}

function route(edge, columns) {
  const { from, to, startY = from.y, endY = to.y } = edge;
  const bend = (x1, y1, x2, y2) => `C${(x1 + x2) / 2},${y1} ${(x1 + x2) / 2},${y2} ${x2},${y2}`;
  // A bend keeps clear of the next column, and of a label if the edge ends there.
  const isNear = to.column === from.column + 1;
  const turn = () =>
    Math.min(columns[from.column + 1].gap * (isNear && edge.labels.length ? 0.4 : 0.9), 150);
  if (goesBack(edge)) {
    const [x, y, gapLeft] = [to.x + to.width, to.y + 15, from.x - from.gap + 12];
    const start = (level) => `M${from.x},${startY}${bend(from.x, startY, gapLeft, level)}`;
    if (to.kind === "queue") return `${start(y)}H${x}`;
    // Between two rows, or it would seem to come out of the queue that it passes behind.
    const under = to.y + (NODE_HEIGHT + ROW_GAP) / 2;
    return `${start(under)}H${x + 50}${bend(x + 50, under, x + 12, y)}H${x}`;
  }
  if (edge.kind === "dead" && to.kind === "queue") {
    return `M${from.x},${startY}C${from.x - 56},${startY} ${to.x - 56},${endY} ${to.x},${endY}`;
  }
  if (edge.kind === "dead") {
    const [x, y] = [to.x + to.width, to.y - 15];
    return `M${from.x},${startY}h-16${bend(from.x - 16, startY, Math.max(from.x - from.gap * 0.6, x + 12), y)}H${x}`;
  }
  const x = from.x + from.width;
  if (to.column <= from.column) {
    const over = Math.min(from.y, to.y) - NODE_HEIGHT;
    return `M${x},${startY}C${x + 90},${over} ${to.x - 90},${over} ${to.x},${endY}`;
  }
  edge.labelRoom = isNear ? to.gap - turn() : to.gap + 60;
  return `M${x},${startY}${bend(x, startY, x + turn(), endY)}H${to.x}`;
}

/** `y` is a box's middle. `available` is the width to fill; the result may need more. */
export function layOut(visible, available) {
  const boxFor = (node) => ({ place: node.kind, ...node, node, into: [], out: [] });
  const boxOf = new Map([...visible].map((node) => [node, boxFor(node)]));
  const edges = [];
  for (const [node, from] of boxOf) {
    for (const edge of node.out) {
      const to = boxOf.get(edge.to);
      if (!to) continue;
      edges.push({ ...edge, from, to });
      from.out.push(edges.at(-1));
      to.into.push(edges.at(-1));
    }
  }
  const boxes = [...boxOf.values()];
  for (const box of boxes) box.height = Math.max(NODE_HEIGHT, leftPorts(box).length * PORT_GAP + 4);
  const { order, height } = assignRows(boxes);
  const { columns, width } = assignX(boxes, assignColumns(boxes, order), available);
  boxes.forEach(assignPorts);
  for (const edge of edges) edge.path = route(edge, columns);
  boxes.sort((a, b) => a.column - b.column || a.y - b.y);
  return { boxes, edges, width, height, zoom: Math.max(available / width, MIN_ZOOM) };
}
