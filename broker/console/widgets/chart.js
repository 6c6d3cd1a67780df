// Line charts of the broker's history. An object must have been fetched `withHistory`.

import { h } from "../core/dom.js";
import { clockTime, compact, count, duration, perSecond } from "../core/format.js";
import { RANGES, chooseRange, levelPoints, rangeSeconds, ratePoints } from "../core/history.js";
import { refresh } from "../core/live.js";
import { options } from "./fields.js";
import { card } from "./parts.js";

const MINUTE_MS = 60_000;

// Which chart the pointer is over, and how far across.
let pointer = null;

/** A round number that can be halved. */
function ceiling(highest) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  return [2, 3, 4, 6, 8, 10].map((step) => step * magnitude).find((top) => top >= highest);
}

function rangePicker(title) {
  const onchange = (event) => {
    chooseRange(event.target.value);
    return refresh();
  };
  const named = { "aria-label": `Range of ${title.toLowerCase()}` };
  return h("select.range", { ...named, value: rangeSeconds(), onchange }, options([...RANGES]));
}

/** Each of `series` is `{label, tone, points}`. */
function chart(title, series, show) {
  const end = Math.max(...series.map(({ points }) => points.at(-1).at));
  // The history begins when the broker starts, and a day's width would squeeze it to nothing.
  const known = Math.max(Math.ceil((end - series[0].points[0].at) / MINUTE_MS), 1) * MINUTE_MS;
  const span = known < rangeSeconds() * 500 ? known : rangeSeconds() * 1000;
  const top = ceiling(Math.max(...series.flatMap(({ points }) => points.map((p) => p.value))));
  const x = (point) => Math.max(100 - (100 * (end - point.at)) / span, 0);
  const y = (point) => 100 - (100 * point.value) / top;
  const isPointed = pointer?.title === title;
  const away = (point) => Math.abs(x(point) - pointer.x);
  const markedIn = (points) =>
    isPointed ? points.reduce((a, b) => (away(a) < away(b) ? a : b)) : points.at(-1);
  const marked = markedIn(series[0].points);

  const lines = series.map(({ points, tone }) => {
    const line = points.map((point) => `${x(point)},${y(point)}`).join(" ");
    return h(
      "g",
      { class: tone },
      h("polygon", { points: `${x(points[0])},100 ${line} 100,100` }),
      h("polyline", { points: line }),
      h("path.dot", { d: `M${x(markedIn(points))},${y(markedIn(points))}h0` }),
    );
  });
  const { length, 0: first } = series[0].points;
  const note =
    length > 1
      ? x(first) > 55 && "The history begins when the broker starts."
      : "No history in this range.";
  const onpointermove = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    pointer = { title, x: (100 * (event.clientX - box.left)) / box.width };
  };
  const plot = h(
    "svg.plot",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      "aria-hidden": true,
      onpointermove,
      onpointerleave: () => (pointer = null),
    },
    h("path.rules", { d: `M0,0H100M0,50H100M0,100H100${isPointed ? `M${x(marked)},0V100` : ""}` }),
    lines.reverse(),
  );
  const legend = series.map(({ label, points, tone }) =>
    h("li", { class: tone }, `${label} `, h("strong", show(markedIn(points).value))),
  );
  return card(
    title,
    h(
      ".chart",
      h("ul.legend", legend),
      h(
        ".y-axis",
        [top, top / 2, 0].map((value) => h("span", compact(value))),
      ),
      plot,
      note && h(".chart-note", note),
      h(".x-axis", h("span", `${duration(span)} earlier`), h("span", clockTime(marked.at))),
    ),
    rangePicker(title),
  );
}

export function depthChart(object) {
  const series = [
    { label: "Ready", tone: "series-1", points: levelPoints(object, "messages_ready") },
    { label: "Unacked", tone: "series-3", points: levelPoints(object, "messages_unacknowledged") },
  ];
  return chart("Queued messages", series, count);
}

/** `labels` names the `message_stats` to draw. */
export function rateChart(object, labels) {
  const series = Object.entries(labels).map(([name, label], index) => ({
    label,
    tone: `series-${index + 1}`,
    points: ratePoints(object, name),
  }));
  return chart("Message rates", series, perSecond);
}

export const FLOW = {
  publish: "In",
  deliver_get: "Delivered",
  ack: "Acked",
  redeliver: "Redelivered",
};
