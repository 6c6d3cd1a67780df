import { h } from "../core/dom.js";
import { logIn, session } from "../core/session.js";
import { input } from "../widgets/fields.js";
import { notice } from "../widgets/parts.js";

async function onsubmit(event) {
  event.preventDefault();
  const { username, password } = Object.fromEntries(new FormData(event.target));
  session.notice = "";
  try {
    await logIn(username, password);
  } catch (error) {
    session.notice = error.message;
  }
}

export function login() {
  const mounted = (element) => element.focus();
  return h(
    "main.login",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "logo.svg", alt: "", width: 48, height: 48 }),
      h("h1", "Log in to Leveret"),
      input("User name", "username", {
        required: true,
        autocomplete: "username",
        autocapitalize: "off",
        mounted,
      }),
      input("Password", "password", { type: "password", autocomplete: "current-password" }),
      session.notice && notice("bad", session.notice),
      h("button.button.primary", "Log in"),
      h(
        "small",
        "A new broker has the user guest, with the password guest, for its own machine only.",
      ),
    ),
  );
}
