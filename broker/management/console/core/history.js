// The samples behind the charts. The broker keeps none, so they start when a page first lists a subject.

export const HISTORY_MS = 10 * 60_000;
const MAX_SUBJECTS = 200;

const subjects = new Map();

export function record(subject, { messages_ready, messages_unacknowledged, message_stats }) {
  const at = Date.now();
  const samples = samplesOf(subject).filter((sample) => sample.at > at - HISTORY_MS);
  samples.push({ at, messages_ready, messages_unacknowledged, message_stats });
  subjects.delete(subject);
  subjects.set(subject, samples);
  if (subjects.size > MAX_SUBJECTS) subjects.delete(subjects.keys().next().value);
}

export const samplesOf = (subject) => subjects.get(subject) ?? [];
export const forgetHistory = () => subjects.clear();
