// Short reports of what an action did.

import { h, redraw } from "../core/dom.js";
import { icon } from "./icons.js";
import { iconButton } from "./parts.js";

const SHOWN_MS = 5000;

const shown = new Map();
let serial = 0;

/** Only good news leaves by itself. The rest stays until the user has moved on. */
export function toast(text, tone = "good") {
  const key = serial++;
  shown.set(key, { text, tone, at: Date.now() });
  if (tone === "good") setTimeout(() => shown.delete(key) && redraw(), SHOWN_MS);
  redraw();
}

/** What has only just come stays, since it may be why the page has changed. */
export function dismissOldToasts() {
  for (const [key, { at }] of shown) if (Date.now() - at >= SHOWN_MS) shown.delete(key);
}

export const reportFailure = (error) => toast(error.message, "bad");

export function toasts() {
  return h(
    ".toasts",
    { "aria-live": "polite" },
    [...shown].map(([key, { text, tone }]) =>
      h(
        ".toast",
        { key, class: tone },
        icon(tone === "good" ? "done" : "warning"),
        h("span", text),
        iconButton("close", "Dismiss", () => shown.delete(key)),
      ),
    ),
  );
}
