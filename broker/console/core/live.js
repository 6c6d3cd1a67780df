// Keeps the open page up to date. A page is `{title, load(), render()}`. One that holds a request
// open also has `opened()`, `closed()` and `pausedOrResumed()`.

import { ApiError, get } from "./api.js";
import { redraw } from "./dom.js";
import { endLogin, inVhost, loadVhosts, session } from "./session.js";

const INTERVAL_MS = 2000;
// The broker answers on the thread that moves messages, so a slow page is asked for less often.
const REST_PER_WORK = 5;
const MAX_REST_MS = 15_000;
const VHOSTS_INTERVAL_MS = 30_000;

// `changes` counts those that were made from here.
export const live = { page: null, overview: null, paused: false, lostSince: null, changes: 0 };

let vhostsDue = 0;

export function open(page) {
  live.page?.closed?.();
  if (!page) Object.assign(live, { overview: null, lostSince: null });
  live.page = page && { ...page, loaded: !page.load, error: null, due: 0 };
  document.title = page ? `${page.title} · Leveret` : "Leveret";
  page?.opened?.();
  if (page) refresh();
}

export function setPaused(paused) {
  live.paused = paused;
  live.page?.pausedOrResumed?.();
}

/** After a change, which may have been to the virtual hosts. */
export function refreshAll() {
  vhostsDue = 0;
  live.changes++;
  return refresh();
}

/** One load at a time, so that an old answer never replaces a newer one. */
export async function refresh() {
  const { page } = live;
  if (!page) return;
  page.stale = true;
  if (page.loading) return;
  page.loading = true;
  while (page.stale && page === live.page) {
    page.stale = false;
    const started = Date.now();
    await load(page);
    const rest = Math.min((Date.now() - started) * REST_PER_WORK, MAX_REST_MS);
    page.due = Date.now() + (live.lostSince ? INTERVAL_MS : Math.max(INTERVAL_MS, rest));
    redraw();
  }
  page.loading = false;
}

async function load(page) {
  const [broker, own] = await Promise.allSettled([loadBroker(page), page.load?.()]);
  if (page !== live.page) return;
  if (broker.reason?.status === 401) {
    endLogin();
    return;
  }
  const error = own.reason ?? broker.reason ?? null;
  if (error && !(error instanceof ApiError)) reportError(error);
  // What is gone may be the chosen virtual host.
  if (error?.status === 404) vhostsDue = 0;
  // A proxy answers 502 to 504 for a broker that is gone.
  const lost = [0, 502, 503, 504].includes(broker.reason?.status);
  live.lostSince = lost ? (live.lostSince ?? Date.now()) : null;
  page.error = lost ? null : error;
  page.loaded ||= own.status === "fulfilled";
}

const loadOverview = async () => get(inVhost("overview"));

async function loadBroker(page) {
  const chosen = session.vhost;
  const isDue = Date.now() >= vhostsDue;
  const asked = [get("whoami"), loadOverview(), isDue && loadVhosts()];
  const [user, overview, vhosts] = await Promise.allSettled(asked);
  if (user.reason) throw user.reason;
  if (page !== live.page) return;
  session.user = user.value;
  if (vhosts.reason) throw vhosts.reason;
  if (overview.reason && !isDue) await loadVhosts();
  if (isDue) vhostsDue = Date.now() + VHOSTS_INTERVAL_MS;
  // The chosen virtual host is gone, or closed to this user now.
  if (session.vhost !== chosen) page.stale = true;
  else if (overview.reason) throw overview.reason;
  else live.overview = overview.value;
}

export function startPolling() {
  setInterval(() => {
    const { page } = live;
    if (page && !page.loading && !live.paused && !document.hidden && Date.now() >= page.due) {
      refresh();
    }
  }, 250);
}
