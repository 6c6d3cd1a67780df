// Requests to the broker's HTTP API.

import { parse, stringify } from "./json.js";
import { plainWords } from "./refusals.js";

const READ_TIMEOUT_MS = 20_000;
const FROM_CONSOLE = { "X-Requested-With": "leveret-console" };

let sessionKey = "";

/** `status` is 0 when the broker did not answer. */
export class ApiError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

function throwUnanswered() {
  throw new ApiError(0, "The broker does not answer.");
}

/** It is one half of the login. The other is a cookie, which no script can read. */
export function useSessionKey(key) {
  sessionKey = key;
}

/** A template tag that escapes names: path`queues/${vhost}/${name}`. */
export function path(literals, ...names) {
  const segments = names.map((name) => {
    // A browser resolves these even when escaped, so the request would reach another object.
    if (name === "." || name === "..") {
      throw new ApiError(400, `A browser cannot address the name '${name}'. Use the command line.`);
    }
    return encodeURIComponent(name.toWellFormed());
  });
  return String.raw(literals, ...segments);
}

/** `expected` has the fields that must still be as they were seen, or is null for a new object. */
function headersFor(expected) {
  const escape = (letter) => `\\u${letter.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const condition = expected !== undefined && stringify(expected).replace(/[^ -~]/g, escape);
  return { "X-Session-Key": sessionKey, ...(condition && { "X-Expected": condition }) };
}

async function request(method, target, body, headers = headersFor()) {
  let response, text;
  try {
    response = await fetch(`api/${target}`, {
      method,
      body: body === undefined || body instanceof Blob ? body : stringify(body),
      headers: { ...headers, ...FROM_CONSOLE, "Content-Type": "application/json" },
      cache: "no-store",
      // The tab may be closed right after logging out.
      keepalive: target === "session",
      // A change may take as long as it needs: giving up would not undo it.
      signal: method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null,
    });
    text = await response.text();
  } catch {
    throwUnanswered();
  }
  return answerOf(response, text);
}

function answerOf(response, text) {
  const isJson = text && response.headers.get("Content-Type")?.includes("json");
  const answer = isJson ? parse(text) : null;
  if (response.ok) return answer;
  const reason = answer?.reason ?? `${response.status} ${response.statusText}`;
  const said = typeof reason === "string" ? reason : stringify(reason);
  throw new ApiError(response.status, plainWords(said));
}

function withQuery(target, query) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${target}?${new URLSearchParams(given)}` : target;
}

export const get = (target, query = {}) => request("GET", withQuery(target, query));

/** Hands `take` each line of JSON of an answer that goes on until it ends or `signal` aborts it. */
export async function follow(target, query, signal, take) {
  const headers = { ...headersFor(), ...FROM_CONSOLE };
  const options = { headers, cache: "no-store", signal };
  const response = await fetch(`api/${withQuery(target, query)}`, options).catch(throwUnanswered);
  if (!response.ok) return answerOf(response, await response.text().catch(throwUnanswered));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read().catch(throwUnanswered);
    if (done || signal.aborted) return null;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line) take(parse(line));
  }
}

export const post = (target, body = {}) => request("POST", target, body);
export const put = (target, body, expected) => request("PUT", target, body, headersFor(expected));
export const patch = (target, body, expected) =>
  request("PATCH", target, body, headersFor(expected));
export const remove = (target, expected) =>
  request("DELETE", target, undefined, headersFor(expected));

/** `{name: value}` for each that differs, with null for one that is gone; and what each was. */
export function edits(before, after) {
  const names = Object.keys({ ...before, ...after }).filter(
    (name) => stringify(before[name]) !== stringify(after[name]),
  );
  const side = (values) => Object.fromEntries(names.map((name) => [name, values[name] ?? null]));
  return { changes: side(after), expected: side(before), isEmpty: !names.length };
}

/** The same request to this address says what it would do, and changes nothing. */
export const previewOf = (target) => `preview/${target}`;

/** For what comes before a login. */
export const anonymously = (method, target, body) => request(method, target, body, {});

export function openSession(name, password) {
  const bytes = new TextEncoder().encode(`${name}:${password}`);
  const login = `Basic ${btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""))}`;
  // Basic authentication alone cannot tell a colon in the name from the one after it.
  const headers = { Authorization: login, "X-User-Name": encodeURIComponent(name.toWellFormed()) };
  return request("POST", "session", {}, headers);
}
