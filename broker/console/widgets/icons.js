// Line icons on a grid of 20.

import { h } from "../core/dom.js";

const ring = (x, y, r) => `M${x - r} ${y}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;

const PATHS = {
  overview: "M2 11h3.5L8 4l4 12 2.5-5H18",
  map: `${ring(4.5, 10, 2.2)}${ring(15.5, 4.5, 2.2)}${ring(15.5, 15.5, 2.2)}M6.5 9l7-3.5M6.5 11l7 3.5`,
  queue: "M2.5 6h15v8h-15zM10 6v8M13.75 6v8",
  exchange: "M2 10h5c4 0 3-5 7-5h3M7 10c4 0 3 5 7 5h3M15 2.5L17.5 5 15 7.5M15 12.5l2.5 2.5-2.5 2.5",
  unroutable: `${ring(10, 10, 7)}M5 5l10 10`,
  dropped: "M3 5.5h14M8 5.5V3h4v2.5M5 5.5L6 17h8l1-11.5M10 14V9M8 11l2-2 2 2",
  trace: `M2 10s3-5.5 8-5.5 8 5.5 8 5.5-3 5.5-8 5.5S2 10 2 10z${ring(10, 10, 2.3)}`,
  connection: "M7 2.5V6M13 2.5V6M4.5 6h11v3a5.5 5 0 0 1-11 0zM10 14v4",
  channel: "M3 7h14l-3-3M17 13H3l3 3",
  consumer: "M10 2.5v9M6.5 8l3.5 3.5L13.5 8M3 12v5h14v-5",
  link: "M2.5 4v12M6 10h11M13 6l4 4-4 4",
  federation: `${ring(10, 10, 7.5)}M2.5 10h15M10 2.5c-4 4-4 11 0 15M10 2.5c4 4 4 11 0 15`,
  user: `${ring(10, 6.5, 3.2)}M3.5 17.5a6.5 5 0 0 1 13 0`,
  vhost: "M10 2.5l7.5 4-7.5 4-7.5-4zM2.5 10.2l7.5 4 7.5-4M2.5 13.8l7.5 4 7.5-4",
  policy: "M10 2.5l6.5 2.5v5c0 4-3 6.5-6.5 7.5C6.5 16.5 3.5 14 3.5 10V5z",
  limit: "M4.5 16a7.5 7.5 0 1 1 11 0M10 11l3-4",
  file: "M4.5 2.5h7l4 4v11h-11zM11 2.5V7h4.5M7.5 11h5M7.5 14h5",
  signal: "M4 16v.1M4 10.5A5.5 5.5 0 0 1 9.5 16M4 5a11 11 0 0 1 11 11",
  add: "M10 4v12M4 10h12",
  close: "M5 5l10 10M15 5L5 15",
  send: "M17.5 2.5l-15 6 6 3 3 6zM8.5 11.5l9-9",
  replay: "M3.5 3v4.5H8M3.8 7.5A6.7 6.7 0 1 1 3.6 12",
  search: `${ring(8.5, 8.5, 5.5)}M12.5 12.5l5 5`,
  warning: "M10 3l8 14H2zM10 8.5v3.5M10 14.5v.1",
  info: `${ring(10, 10, 7.5)}M10 9.5V14M10 6.4v.1`,
  done: "M4 10.5l4 4 8-9",
  pause: "M7 4.5v11M13 4.5v11",
  play: "M6 4l10 6-10 6z",
  theme: "M16.5 12A7 7 0 0 1 8 3.5a7 7 0 1 0 8.5 8.5z",
  leave: "M8 3.5H4v13h4M8.5 10h9M14.5 7l3 3-3 3",
  menu: "M3 5.5h14M3 10h14M3 14.5h14",
};

export function icon(name) {
  const shape = h("path", { d: PATHS[name] });
  return h("svg.icon", { viewBox: "0 0 20 20", "aria-hidden": true }, shape);
}
