// Line charts of the samples in history.js.

import { h } from "../core/dom.js";
import { clockTime, compact, count, duration, perSecond, rateOf } from "../core/format.js";
import { HISTORY_MS, samplesOf } from "../core/history.js";
import { card } from "./parts.js";

const WINDOWS_MS = [30_000, 60_000, 120_000, 300_000, HISTORY_MS];
// Samples further apart than this were not watched in between, so no line joins them.
const GAP_MS = 25_000;

// Which chart the pointer is over, and how far across.
let pointer = null;

/** A round number that can be halved. */
function ceiling(highest) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  return [2, 3, 4, 6, 8, 10].map((step) => step * magnitude).find((top) => top >= highest);
}

function stretches(samples) {
  const found = [];
  samples.forEach((sample, index) => {
    if (!index || sample.at - samples[index - 1].at > GAP_MS) found.push([]);
    found.at(-1).push(sample);
  });
  return found;
}

function chart(title, subject, series, show) {
  const samples = samplesOf(subject);
  if (!samples.length) return null;
  const end = samples.at(-1).at;
  const span = WINDOWS_MS.find((ms) => ms >= end - samples[0].at) ?? HISTORY_MS;
  const top = ceiling(Math.max(...series.flatMap(({ read }) => samples.map(read))));
  const x = (sample) => 100 - (100 * (end - sample.at)) / span;
  const isPointed = pointer?.title === title;
  const away = (sample) => Math.abs(x(sample) - pointer.x);
  const marked = isPointed ? samples.reduce((a, b) => (away(a) < away(b) ? a : b)) : samples.at(-1);

  const lines = series.map(({ read, tone }) => {
    const y = (sample) => 100 - (100 * read(sample)) / top;
    const draw = (stretch) => {
      const points = stretch.map((sample) => `${x(sample)},${y(sample)}`).join(" ");
      const area = `${x(stretch[0])},100 ${points} ${x(stretch.at(-1))},100`;
      return [h("polygon", { points: area }), h("polyline", { points })];
    };
    const dot = h("path.dot", { d: `M${x(marked)},${y(marked)}h0` });
    return h("g", { class: tone }, stretches(samples).map(draw), dot);
  });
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
  const legend = series.map(({ label, read, tone }) =>
    h("li", { class: tone }, `${label} `, h("strong", show(read(marked)))),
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
      samples.length < 4 && h(".chart-note", "The chart fills in while this page is open."),
      h(".x-axis", h("span", `${duration(span)} earlier`), h("span", clockTime(marked.at))),
    ),
  );
}

export function depthChart(subject) {
  const series = [
    { label: "Ready", tone: "series-1", read: (sample) => sample.messages_ready ?? 0 },
    { label: "Unacked", tone: "series-3", read: (sample) => sample.messages_unacknowledged ?? 0 },
  ];
  return chart("Queued messages", subject, series, count);
}

/** `labels` names the `message_stats` to draw. */
export function rateChart(subject, labels) {
  const series = Object.entries(labels).map(([name, label], index) => ({
    label,
    tone: `series-${index + 1}`,
    read: (sample) => rateOf(sample, name),
  }));
  return chart("Message rates", subject, series, perSecond);
}

export const FLOW = {
  publish: "In",
  deliver_get: "Delivered",
  ack: "Acked",
  redeliver: "Redelivered",
};
