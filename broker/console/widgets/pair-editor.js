// Edits a table of typed values: arguments, headers, properties or a policy's definition.

import { h } from "../core/dom.js";
import { valueText } from "../core/format.js";
import { parse } from "../core/json.js";
import { amountOf, settingOf } from "../core/settings.js";
import { options } from "./fields.js";
import { iconButton } from "./parts.js";

const TYPES = [
  ["text", "Text"],
  ["number", "Number"],
  ["boolean", "Boolean"],
  ["json", "JSON"],
];

function typeOf(value) {
  return (
    { string: "text", number: "number", bigint: "number", boolean: "boolean" }[typeof value] ??
    "json"
  );
}

function valueOf({ name, type, text }) {
  if (type === "text") return text;
  try {
    const value = parse(text);
    if (type === "json" || typeOf(value) === type) return value;
  } catch {
    // Reported below, with the name.
  }
  const wanted = { number: "a number", boolean: "true or false", json: "JSON" }[type];
  throw new Error(`The value of '${name}' must be ${wanted}.`);
}

/**
 * `known` are offered by name (see settings.js), and `other` is the button for any other name.
 * `types` are the AMQP types of the `initial` values, where JSON cannot say them.
 */
export function pairEditor(legend, settings = {}) {
  const { known = {}, initial = {}, types = {}, other = "Other", onchange } = settings;
  let serial = 0;
  let rows = Object.entries(initial).map(([name, value]) => ({
    key: serial++,
    name,
    type: typeOf(value),
    text: valueText(value),
    setting: settingOf(known, name),
    given: { type: typeOf(value), exact: settingOf(types, name) },
  }));
  const exactType = ({ type, given }) => (type === given?.type ? given.exact : undefined);

  function add(name, setting) {
    const text = setting?.choices?.[0] ?? (setting?.type === "boolean" ? "true" : "");
    rows.push({ key: serial++, name, setting, text, type: setting?.type ?? "text", isNew: true });
  }

  function drawRow(pair) {
    const { setting } = pair;
    const bound = (part, label) => ({
      value: pair[part],
      spellcheck: "false",
      "aria-label": label,
      oninput(event) {
        pair[part] = event.target.value;
        onchange?.();
      },
    });
    const drop = (event) => {
      event.target.closest("fieldset").focus();
      rows = rows.filter((each) => each !== pair);
      onchange?.();
    };
    const choices = setting?.choices ?? (setting?.type === "boolean" ? ["true", "false"] : null);
    const value = bound("text", setting?.label ?? "Value");
    const amount = amountOf(setting, pair.text);
    return h(
      ".pair",
      { key: pair.key, mounted: (row) => pair.isNew && row.querySelector("input, select").focus() },
      setting ? h("code", pair.name) : h("input", { ...bound("name", "Key"), placeholder: "Key" }),
      choices
        ? h("select.wide", value, options(choices))
        : h("input", {
            ...value,
            class: setting && "wide",
            placeholder: setting?.label ?? "Value",
          }),
      !setting && h("select", bound("type", "Type of value"), options(TYPES)),
      iconButton("close", `Remove ${pair.name || "row"}`, drop),
      exactType(pair) && h("small", `Its AMQP type is ${valueText(exactType(pair))}.`),
      setting?.help && h("small", setting.help, amount && h("strong", ` That is ${amount}.`)),
    );
  }

  const offer = (label, onclick, title) =>
    h("button.chip", { key: label, type: "button", onclick, title }, `+ ${label}`);

  return {
    /** `applies(name)` narrows what is offered. */
    render(applies = () => true) {
      const offered = Object.entries(known).filter(
        ([name, { isUnoffered }]) =>
          !isUnoffered && applies(name) && !rows.some((pair) => pair.name === name),
      );
      return h(
        "fieldset.pairs",
        { tabindex: -1 },
        h("legend", legend),
        rows.map(drawRow),
        h(
          ".chips",
          offered.map(([name, setting]) => offer(setting.label, () => add(name, setting), name)),
          other && offer(other, () => add("")),
        ),
      );
    },

    types: () =>
      Object.fromEntries(rows.filter(exactType).map((pair) => [pair.name, exactType(pair)])),

    value() {
      const filled = rows.filter(({ name, text }) => name || text);
      const names = filled.map(({ name }) => name);
      if (names.includes("")) throw new Error(`${legend}: a value has no key.`);
      const repeated = names.find((name, index) => names.indexOf(name) !== index);
      if (repeated) throw new Error(`${legend}: '${repeated}' is given twice.`);
      return Object.fromEntries(filled.map((pair) => [pair.name, valueOf(pair)]));
    },
  };
}
