// A message's body as JSON, text or hex.

import { h } from "../core/dom.js";

// Past these, an element for each token or row would make the page sluggish.
const MAX_COLOURED = 60_000;
const MAX_DEPTH = 40;
export const MAX_HEX_BYTES = 65_536;

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"?|[{}[\],:]|[^\s{}[\],:"]+/g;
const JSON_TOKEN = /^(?:"|[{}[\],:]$|(?:true|false|null|-?\d[\d.]*(?:[eE][+-]?\d+)?)$)/;

/** Many encoders of JSON escape everything outside ASCII, which hides what a text says. */
export function unescaped(text) {
  const readable = (escapes) => JSON.stringify(JSON.parse(`"${escapes}"`)).slice(1, -1);
  const replace = (found, escapes) => (escapes ? readable(escapes) : found);
  return text.replace(/((?:\\u[0-9a-fA-F]{4})+)|\\./g, replace);
}

/** Its last token may be cut anywhere. */
function beginsAsJson(text) {
  const isToken = (token) => JSON_TOKEN.test(token);
  return /^\s*[{[]/.test(text) && text.match(TOKEN).slice(0, -1).every(isToken);
}

export function bytesOf({ payload, payload_encoding: encoding }) {
  if (encoding !== "base64") return new TextEncoder().encode(payload);
  return Uint8Array.from(atob(payload), (character) => character.charCodeAt(0));
}

function isJson({ payload, payload_encoding: encoding, truncated }) {
  if (encoding === "base64" || payload.length > MAX_COLOURED * 20) return false;
  if (truncated) return beginsAsJson(payload);
  try {
    return typeof JSON.parse(payload) === "object";
  } catch {
    return false;
  }
}

/** The ways to show this body, the best first. */
export function viewsOf(message) {
  if (message.payload_encoding === "base64") return ["Hex", "Base64"];
  return isJson(message) ? ["JSON", "Text", "Hex"] : ["Text", "Hex"];
}

// From the tokens, since parsing would round long numbers and reorder keys.
function formatJson(text) {
  const tokens = text.match(TOKEN);
  let depth = 0;
  const newline = () => `\n${"  ".repeat(Math.min(Math.max(depth, 0), MAX_DEPTH))}`;
  const paint = (tone, token) =>
    text.length > MAX_COLOURED ? token : h("span", { class: tone }, token);
  const parts = tokens.map((token, index) => {
    if ("{[".includes(token))
      return "}]".includes(tokens[index + 1]) ? token : (depth++, token + newline());
    if ("}]".includes(token))
      return "{[".includes(tokens[index - 1]) ? token : (depth--, newline() + token);
    if (token === ",") return token + newline();
    if (token === ":") return ": ";
    if (token[0] !== '"') return paint("json-literal", token);
    return paint(tokens[index + 1] === ":" ? "json-key" : "json-string", unescaped(token));
  });
  return text.length > MAX_COLOURED ? parts.join("") : parts;
}

const hexOf = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join(" ");

function formatHex(bytes) {
  const rows = [];
  for (let offset = 0; offset < Math.min(bytes.length, MAX_HEX_BYTES); offset += 16) {
    const row = bytes.subarray(offset, offset + 16);
    const text = String.fromCharCode(...row).replace(/[^ -~]/g, ".");
    rows.push(`${offset.toString(16).padStart(4, "0")}  ${hexOf(row).padEnd(47)}  ${text}`);
  }
  return rows.join("\n");
}

export function formatBody(message, view) {
  if (view === "JSON") return formatJson(message.payload);
  return view === "Hex" ? formatHex(bytesOf(message)) : message.payload;
}

export function preview({ payload, payload_encoding }) {
  if (payload_encoding !== "base64") return unescaped(payload.slice(0, 1200)).slice(0, 200);
  return hexOf(bytesOf({ payload: payload.slice(0, 40), payload_encoding }));
}
