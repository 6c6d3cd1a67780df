// The URIs of links. A parameter has one or a list, with passwords before the host and in the query.

const MASK = "••••";
const SECRETS = [/(?<=\/\/[^/:@]*:)[^/]*(?=@)/, /(?<=[?&]password=)[^&]*/];

const masked = (uri) => SECRETS.reduce((text, secret) => text.replace(secret, MASK), uri);

/** Only where they lead. */
export function withoutSecrets(uris) {
  const cut = (uri) => uri.replace(/\/\/.*@/s, "//").replace(/\?.*/s, "");
  return [uris].flat().map(cut).join(", ");
}

/** For a form's field, from which `urisFrom` reads them again. */
export const urisText = (uris = []) => [uris].flat().map(masked).join(" ");

export const hasPassword = (uris) => urisText(uris).includes(MASK);

/** Each mask gives way to the password that was stored in its place. */
export function urisFrom(text, stored = []) {
  if (text === urisText(stored)) return stored;
  const old = [stored].flat();
  const unmasked = (uri, index) => {
    const before = old.find((each) => masked(each) === uri) ?? old[index] ?? "";
    const restore = (secret) => (given) => (given === MASK && before.match(secret)?.[0]) || given;
    const whole = SECRETS.reduce((text, secret) => text.replace(secret, restore(secret)), uri);
    if (whole.includes(MASK)) throw new Error(`Type the whole password in place of ${MASK}.`);
    return whole;
  };
  const uris = text.trim().split(/\s+(?=amqps?:\/\/)/).map(unmasked);
  return uris.length > 1 ? uris : uris[0];
}

/** The virtual host of a URI that has no host, and so means this broker. */
export function vhostHere(uri, byDefault) {
  const found = typeof uri === "string" && uri.match(/^amqp:\/\/(?:[^/]*@)?(?:\/([^/?]*))?(?:\?|$)/);
  try {
    return found ? decodeURIComponent(found[1] ?? "") || byDefault : null;
  } catch {
    // The broker says what is wrong with it.
    return null;
  }
}
