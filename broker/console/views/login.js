import { h, redraw } from "../core/dom.js";
import { logIn, session } from "../core/session.js";
import { goToProvider, waysIn } from "../core/sign-on.js";
import { input } from "../widgets/fields.js";
import { button, notice } from "../widgets/parts.js";

const RETRY_MS = 2000;

let ways = null; // Until the broker has said how one logs in here.

export async function loadWaysIn() {
  try {
    ways = await waysIn();
  } catch {
    ways ??= { takes_passwords: true, providers: [] };
    setTimeout(loadWaysIn, RETRY_MS);
  }
  redraw();
}

async function attempt(work) {
  session.notice = "";
  try {
    await work();
  } catch (error) {
    session.notice = error.message;
  }
}

function onsubmit(event) {
  event.preventDefault();
  const { username, password } = Object.fromEntries(new FormData(event.target));
  return attempt(() => logIn(username, password));
}

function providerButton(provider) {
  const label = ways.providers.length > 1 ? `Log in to ${provider.label}` : "Use single sign-on";
  return button(label, () => attempt(() => goToProvider(provider)), { tone: "primary" });
}

function passwordFields() {
  const mounted = (element) => element.focus();
  return [
    input("User name", "username", {
      required: true,
      autocomplete: "username",
      autocapitalize: "off",
      mounted,
    }),
    input("Password", "password", { type: "password", autocomplete: "current-password" }),
  ];
}

export function login() {
  if (!ways) return null;
  const isPlain = !ways.providers.length;
  return h(
    "main.login",
    h(
      "form.card",
      { onsubmit },
      h("img", { src: "logo.svg", alt: "", width: 48, height: 48 }),
      h("h1", "Log in to Leveret"),
      ways.providers.map(providerButton),
      ways.takes_passwords && passwordFields(),
      session.notice && notice("bad", session.notice),
      ways.takes_passwords && h("button.button", { class: isPlain && "primary" }, "Log in"),
      isPlain &&
        h(
          "small",
          "A new broker has the user guest, with the password guest, for its own machine only.",
        ),
    ),
  );
}
