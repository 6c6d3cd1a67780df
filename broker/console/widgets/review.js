// What a form shows between being filled in and being sent.
//
// A review is `{content, harm, slack, isGrave}`, or nothing if there is nothing to say. `harm` has
// the counts that `content` gives. The review is made again just before sending, and shown again if
// a count has grown by more than the share `slack`.

import { STRAY, withStraysShown } from "../core/format.js";
import { withoutSecrets } from "../core/uris.js";
import { code, notice } from "./parts.js";

const fieldsOf = (form) =>
  [...form.querySelectorAll("input, select, textarea")].filter((each) => !each.closest(".review"));

/** It changes whenever what is filled in does. */
export function fingerprintOf(form) {
  return JSON.stringify(fieldsOf(form).map(({ value, checked }) => [value, checked]));
}

/** A URI may hold a password. The strays at its ends stay. */
function shownOf(value) {
  if (!value.includes("//")) return value;
  const bare = value.replace(STRAY, "");
  return value.replace(bare, () => withoutSecrets(bare));
}

function strayWarnings(form) {
  const hasStrays = (field) =>
    field.type === "text" && !field.readOnly && field.value.search(STRAY) >= 0;
  const warn = (field) =>
    notice(
      "warn",
      `${field.getAttribute("aria-label") ?? field.labels[0].textContent}: `,
      code(withStraysShown(shownOf(field.value))),
      " has a space or an unseen character at one end, which counts as a part of it.",
    );
  return fieldsOf(form).filter(hasStrays).map(warn);
}

export async function reviewOf(form, review, values) {
  const strays = strayWarnings(form);
  const found = await review?.(values);
  if (!found && !strays.length) return null;
  return { harm: {}, slack: 0, ...found, content: [strays, found?.content] };
}

export function isCoveredBy(shown, { harm, slack }) {
  return Object.keys(harm).every((name) => harm[name] <= (shown.harm[name] ?? 0) * (1 + slack));
}

/** A review of plain sentences. Any that is false is left out. */
export function warnings(...texts) {
  const given = texts.flat().filter(Boolean);
  const content = given.map((text) => notice("warn", text));
  return given.length > 0 && { content, harm: { warnings: given.length }, isGrave: true };
}

/** One review of all that these say. */
export function together(...reviews) {
  const given = reviews.filter(Boolean);
  return (
    given.length > 0 && {
      ...Object.assign({}, ...given),
      content: given.map(({ content }) => content),
      harm: Object.assign({}, ...given.map(({ harm }) => harm)),
      isGrave: given.some(({ isGrave }) => isGrave),
    }
  );
}
