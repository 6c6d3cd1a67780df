// Single sign-on: the way to an identity provider, and back from it with a session's key.

import { readQuery } from "./address.js";
import { anonymously, get, useSessionKey } from "./api.js";

const ATTEMPT = "leveret.sign-on";
const REFUSALS = {
  tag: "This user needs a tag, such as management, to use the console.",
  token: "The broker does not accept this login; its log says why.",
};

// Only the browser knows under which address a proxy shows the console.
const home = new URL(".", location.href).href;

export const waysIn = () => anonymously("GET", "sign-on");

export async function goToProvider({ id, url }) {
  const attempt = url ? { url } : await anonymously("POST", "sign-on/attempts", { id, home });
  sessionStorage.setItem(ATTEMPT, JSON.stringify({ ...attempt, id, page: location.hash }));
  location.assign(attempt.url);
}

/** `{key, logoutUrl}` if a provider has just sent the browser back, or else null. */
export async function comeBack() {
  if (location.hash.split("?")[0] !== "#/sign-on") return null;
  const { code, state, error, key, refused } = readQuery();
  const attempt = JSON.parse(sessionStorage.getItem(ATTEMPT)) ?? {};
  sessionStorage.removeItem(ATTEMPT);
  history.replaceState(null, "", attempt.page || "#/");
  if (refused) throw new Error(refused === "tag" ? REFUSALS.tag : REFUSALS.token);
  if (key) {
    // Any link can have a key in it, and a wrong one must not replace the login that is there.
    useSessionKey(key);
    await get("whoami").finally(() => useSessionKey(""));
    return { key, logoutUrl: "" };
  }
  if (!state || state !== attempt.state) throw new Error("That login did not begin in this tab.");
  if (!code) throw new Error(`The identity provider refused the login: ${error}`);
  const { id, verifier } = attempt;
  const opened = await anonymously("POST", "sign-on", { id, home, code, verifier });
  return { key: opened.key, logoutUrl: attempt.logout_url };
}
