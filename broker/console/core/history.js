// How far back the charts look, and the broker's samples as points to draw.

const RANGE = "leveret.range";
const POINTS = 120;
const FINEST_SECONDS = 5;
// A young broker has too few longer steps to draw. An older one lengthens them itself.
const LONGEST_ASKED_SECONDS = 30;

export const RANGES = new Map([
  [60, "Last minute"],
  [600, "Last 10 minutes"],
  [3600, "Last hour"],
  [28_800, "Last 8 hours"],
  [86_400, "Last day"],
]);

export function rangeSeconds() {
  const stored = Number(localStorage.getItem(RANGE));
  return RANGES.has(stored) ? stored : 600;
}

export const chooseRange = (seconds) => localStorage.setItem(RANGE, seconds);

const stepSeconds = () => Math.max(rangeSeconds() / POINTS, FINEST_SECONDS);

/** The query that makes the API add samples. */
export function withHistory() {
  const [age, step] = [rangeSeconds(), Math.min(stepSeconds(), LONGEST_ASKED_SECONDS)];
  return { lengths_age: age, lengths_incr: step, msg_rates_age: age, msg_rates_incr: step };
}

const pointsOf = (details) =>
  (details?.samples ?? []).map((each) => ({ at: each.timestamp, value: each.sample })).reverse();

/** The present comes last. It is kept near the samples, since this machine's clock may be off. */
function upToNow(points, latest, value) {
  const since = Math.min(Math.max(Date.now() - latest, 1), stepSeconds() * 1000);
  return [...points, { at: latest ? latest + since : Date.now(), value }];
}

/** Each point is `{at, value}`, the oldest first. */
export function levelPoints(object, name) {
  const points = pointsOf(object[`${name}_details`]);
  return upToNow(points, points.at(-1)?.at, object[name] ?? 0);
}

export function ratePoints(object, name) {
  const details = object.message_stats?.[`${name}_details`];
  const counts = pointsOf(details);
  const points = counts.slice(1).map(({ at, value }, index) => {
    const before = counts[index];
    return { at, value: (Math.max(value - before.value, 0) * 1000) / (at - before.at) };
  });
  return upToNow(points, counts.at(-1)?.at, details?.rate ?? 0);
}
