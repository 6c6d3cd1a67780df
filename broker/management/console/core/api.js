// Requests to the broker's HTTP API.

import { parse, stringify } from "./json.js";

const READ_TIMEOUT_MS = 20_000;

let authorization = "";

/** `status` is 0 when the broker did not answer. */
export class ApiError extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export function authorizeAs(header) {
  authorization = header;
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

async function request(method, target, body) {
  let response, text;
  try {
    response = await fetch(`api/${target}`, {
      method,
      body: body === undefined || body instanceof Blob ? body : stringify(body),
      headers: {
        Authorization: authorization,
        "Content-Type": "application/json",
        "X-Requested-With": "leveret-console",
      },
      cache: "no-store",
      // A change may take as long as it needs: giving up would not undo it.
      signal: method === "GET" ? AbortSignal.timeout(READ_TIMEOUT_MS) : null,
    });
    text = await response.text();
  } catch {
    throw new ApiError(0, "The broker does not answer.");
  }
  const isJson = text && response.headers.get("Content-Type")?.includes("json");
  const answer = isJson ? parse(text) : null;
  if (response.ok) return answer;
  const reason = answer?.reason ?? `${response.status} ${response.statusText}`;
  throw new ApiError(response.status, typeof reason === "string" ? reason : stringify(reason));
}

export function get(target, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return request("GET", given.length ? `${target}?${new URLSearchParams(given)}` : target);
}

export const put = (target, body = {}) => request("PUT", target, body);
export const post = (target, body = {}) => request("POST", target, body);
export const patch = (target, body) => request("PATCH", target, body);
export const remove = (target) => request("DELETE", target);

/** PUT creates or overwrites, so a form that means to create has to look first. */
export async function refuseExisting(target, subject) {
  try {
    await get(target);
  } catch (error) {
    if (error.status === 404) return;
    throw error;
  }
  throw new Error(`${subject} already exists.`);
}
