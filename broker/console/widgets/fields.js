// Labelled form fields. Each keeps what was typed into it until the form is sent.

import { get } from "../core/api.js";
import { h, redraw } from "../core/dom.js";
import { withStraysShown } from "../core/format.js";
import { session } from "../core/session.js";

const SUGGESTIONS = 30;

function field(label, name, help, control) {
  const id = `field-${name}`;
  return h(
    ".field",
    h("label", { for: id }, label),
    control({ id, name, "aria-describedby": help ? `${id}-help` : null }),
    help && h("small", { id: `${id}-help` }, help),
  );
}

export function input(label, name, { help, ...props } = {}) {
  return field(label, name, help, (own) => h("input", { spellcheck: "false", ...own, ...props }));
}

export function textArea(label, name, { help, ...props } = {}) {
  return field(label, name, help, (own) =>
    h("textarea", { spellcheck: "false", ...own, ...props }),
  );
}

/** `choices` are values, or `[value, label]`. */
export function options(choices) {
  return choices.map((each) => {
    const [value, label] = Array.isArray(each) ? each : [each, withStraysShown(each)];
    return h("option", { key: value, value }, label);
  });
}

export function select(label, name, choices, { help, ...props } = {}) {
  return field(label, name, help, (own) => h("select", { ...own, ...props }, options(choices)));
}

/** Of several, none is filled in unasked. */
export function choice(label, name, names, value = "") {
  const isKnown = names.length === 1 || names.includes(value);
  const choices = isKnown ? names : [["", "Choose…"], ...names];
  return select(label, name, choices, { required: true, ...(names.includes(value) && { value }) });
}

/** It starts at the virtual host that is chosen in the sidebar. */
export const vhostField = (names, name = "vhost") =>
  choice("Virtual host", name, names, session.vhost);

export function checkbox(label, name, { help, checked } = {}) {
  return h(
    "label.check",
    h("input", {
      type: "checkbox",
      name,
      defaultChecked: checked,
      "aria-label": label,
      "aria-description": help,
    }),
    h("span", label, help && h("small", help)),
  );
}

export const row = (...fields) => h(".field-row", fields);

/** A name field that suggests what the broker has, a few at a time since there may be thousands. */
export function namePicker() {
  let names = [];
  let latest = 0;
  async function suggest(source, text) {
    const mine = ++latest;
    const query = { page: 1, page_size: SUGGESTIONS, name: text, columns: "name,exclusive" };
    // The field works without suggestions, and sending the form reports a real failure.
    const found = await get(source, query).catch(() => ({ items: [] }));
    const usable = found.items.filter(({ name, exclusive }) => name && !exclusive);
    if (mine === latest) names = usable.map(({ name }) => name);
    redraw();
  }
  return (label, name, source) => {
    const ask = (event) => suggest(source, event.target.value);
    return [
      input(label, name, { required: true, list: `${name}-names`, onfocus: ask, oninput: ask }),
      h("datalist", { id: `${name}-names` }, options(names)),
    ];
  };
}
