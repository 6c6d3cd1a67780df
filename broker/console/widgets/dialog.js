// Modal forms. The browser's own dialog traps the focus, and closes on Escape.

import { h, redraw } from "../core/dom.js";
import { refreshAll } from "../core/live.js";
import { button, iconButton, notice, vhostLabel } from "./parts.js";
import { fingerprintOf, isCoveredBy, reviewOf } from "./review.js";
import { toast } from "./toast.js";

export const STAY_OPEN = Symbol("stay open");

let current = null;
let serial = 0;

/**
 * `body(values)` draws the fields, and `submit(values, shown)` acts on them. What it returns is
 * shown as a toast, and what it throws is shown in the form, which then stays as it was filled in.
 *
 * `review(values)` says what submitting would do (see review.js). It must have been `shown` before
 * anything is submitted. A form that stays open sends the same values twice only through `again`.
 */
export function openForm(form) {
  current = { tone: "primary", dismiss: "Cancel", ...form, key: serial++, values: {}, error: "" };
  redraw();
}

/** With nothing to fill in, its `review` is shown at once. */
export function confirmAction({ text, ...form }) {
  openForm({ tone: "danger", isBrief: true, body: () => text && h("p", text), ...form });
}

export function closeDialogs() {
  current = null;
}

const valuesOf = (form) => Object.fromEntries(new FormData(form));

/** Whether all that would follow has been shown. If not, it is now. */
async function hasShownAll(dialog, form) {
  const fingerprint = fingerprintOf(form);
  const found = await reviewOf(form, dialog.review, valuesOf(form));
  if (!dialog.element.open || fingerprint !== fingerprintOf(form)) return false;
  const before = dialog.shown?.fingerprint === fingerprint ? dialog.shown : null;
  if (!found || (before && isCoveredBy(before, found))) return true;
  dialog.shown = { ...found, fingerprint, isRevised: Boolean(before), key: serial++ };
  return false;
}

async function submit(dialog, form) {
  if (!(await hasShownAll(dialog, form))) return;
  const fingerprint = fingerprintOf(form);
  dialog.isSending = true;
  redraw();
  try {
    const report = await dialog.submit(valuesOf(form), dialog.shown);
    if (report === STAY_OPEN) Object.assign(dialog, { sent: fingerprint, shown: null });
    else dialog.element.close();
    if (typeof report === "string") toast(report);
  } finally {
    dialog.isSending = false;
    refreshAll();
  }
}

async function attempt(dialog, work) {
  if (dialog.isBusy) return;
  Object.assign(dialog, { isBusy: true, error: "" });
  try {
    await work(dialog, dialog.element.querySelector("form"));
  } catch (error) {
    dialog.error = error.status === 412 ? `${error.message}. Nothing was done.` : error.message;
    if (!dialog.element.open) toast(dialog.error, "bad");
  }
  dialog.isBusy = false;
  redraw();
}

// The second half of a double click, or a key that is held, would answer a question unread.
function ignoreRepeats(event) {
  const isHeldEnter = event.repeat && event.key === "Enter" && !event.target.matches("textarea");
  if (isHeldEnter || (event.detail > 1 && event.target.closest("footer"))) event.preventDefault();
}

function shownReview({ shown }) {
  const mounted = (element) => element.scrollIntoView({ block: "nearest" });
  return h(
    ".review",
    { key: shown.key, role: "status", mounted },
    shown.isRevised && notice("warn", "This has changed since you looked, so nothing was done."),
    shown.content,
  );
}

function footer(dialog, close) {
  const { shown, sent, isBrief, isBusy } = dialog;
  const asks = shown && !isBrief;
  const again = (event) => event.detail < 2 && attempt(dialog, submit);
  return h(
    "footer",
    sent && button(dialog.again, again, { tone: "again", "aria-busy": Boolean(isBusy) }),
    // Closing the form does not call back what has been sent.
    button(dialog.isSending ? "Hide" : dialog.dismiss, close),
    h(
      "button.button",
      {
        class: asks && shown.isGrave ? "danger" : dialog.tone,
        "aria-busy": Boolean(isBusy),
        "aria-disabled": Boolean(sent),
      },
      asks ? "Confirm" : dialog.action,
    ),
  );
}

export function dialogs() {
  const dialog = current;
  if (!dialog) return null;
  const close = () => dialog.element.close();
  const mounted = (element) => {
    dialog.element = element;
    element.showModal();
    element.querySelector(dialog.isBrief ? "footer button" : "input, select, textarea")?.focus();
    dialog.values = valuesOf(element.querySelector("form"));
    if (dialog.isBrief && dialog.review) attempt(dialog, hasShownAll);
    redraw();
  };
  const onclose = () => {
    if (current === dialog) current = null;
  };
  const oninput = ({ currentTarget: form }) => {
    const fingerprint = fingerprintOf(form);
    dialog.values = valuesOf(form);
    if (dialog.shown?.fingerprint !== fingerprint) dialog.shown = null;
    if (dialog.sent !== fingerprint) dialog.sent = null;
  };
  const onclick = (event) => {
    ignoreRepeats(event);
    // Buttons add and remove fields.
    if (event.target.closest("button") || !event.target.isConnected) oninput(event);
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (!dialog.sent) attempt(dialog, submit);
  };
  return h(
    "dialog",
    {
      key: dialog.key,
      class: dialog.isBrief && "brief",
      "aria-labelledby": "dialog-title",
      mounted,
      onclose,
    },
    h(
      "form",
      { onsubmit, oninput, onclick, onkeydown: ignoreRepeats, autocomplete: "off" },
      h(
        "header",
        h(
          "div",
          h("h2", { id: "dialog-title" }, dialog.title),
          dialog.vhost && h(".about", vhostLabel(dialog.vhost)),
        ),
        iconButton("close", "Close form", close),
      ),
      h(".dialog-body", dialog.body(dialog.values), dialog.shown && shownReview(dialog)),
      dialog.error && notice("bad", dialog.error),
      footer(dialog, close),
    ),
  );
}
