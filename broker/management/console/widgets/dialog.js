// Modal forms. The browser's own dialog traps the focus, and closes on Escape.

import { h, redraw } from "../core/dom.js";
import { refreshAll } from "../core/live.js";
import { button, iconButton, notice } from "./parts.js";
import { toast } from "./toast.js";

export const STAY_OPEN = Symbol("stay open");

let current = null;
let serial = 0;

/**
 * `body(values)` draws the fields, and `submit(values)` acts on them. What it returns is shown as
 * a toast, and what it throws is shown in the form, which then stays as it was filled in.
 */
export function openForm({ title, action, body, submit, tone = "primary", dismiss = "Cancel" }) {
  current = { title, action, body, submit, tone, dismiss, key: serial++, values: {}, error: "" };
  redraw();
}

export function confirmAction({ title, text, action, submit }) {
  openForm({ title, action, submit, tone: "danger", body: () => h("p", text) });
}

export function closeDialogs() {
  current = null;
}

const valuesOf = (form) => Object.fromEntries(new FormData(form));

async function send(dialog, form) {
  if (dialog.busy) return;
  Object.assign(dialog, { busy: true, error: "" });
  try {
    const report = await dialog.submit(valuesOf(form));
    if (report !== STAY_OPEN) {
      dialog.element.close();
      if (typeof report === "string") toast(report);
    }
    refreshAll();
  } catch (error) {
    dialog.error = error.message;
    if (!dialog.element.open) toast(error.message, "bad");
  }
  dialog.busy = false;
}

export function dialogs() {
  const dialog = current;
  if (!dialog) return null;
  const close = () => dialog.element.close();
  const isDangerous = dialog.tone === "danger";
  const mounted = (element) => {
    dialog.element = element;
    element.showModal();
    element.querySelector(isDangerous ? "footer button" : "input, select, textarea")?.focus();
    dialog.values = valuesOf(element.querySelector("form"));
    redraw();
  };
  const onclose = () => {
    if (current === dialog) current = null;
  };
  const onsubmit = (event) => {
    event.preventDefault();
    return send(dialog, event.target);
  };
  const oninput = (event) => (dialog.values = valuesOf(event.currentTarget));
  return h(
    "dialog",
    {
      key: dialog.key,
      class: isDangerous && "brief",
      "aria-labelledby": "dialog-title",
      mounted,
      onclose,
    },
    h(
      "form",
      { onsubmit, oninput, autocomplete: "off" },
      h(
        "header",
        h("h2", { id: "dialog-title" }, dialog.title),
        iconButton("close", "Close form", close),
      ),
      h(".dialog-body", dialog.body(dialog.values)),
      dialog.error && notice("bad", dialog.error),
      h(
        "footer",
        button(dialog.dismiss, close),
        h(
          "button.button",
          { class: dialog.tone, "aria-busy": Boolean(dialog.busy) },
          dialog.action,
        ),
      ),
    ),
  );
}
