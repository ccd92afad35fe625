// Calls to the server. Paths are relative to the page, so a proxy may put a prefix before them.

import { recall, remember } from "./memory.js";
import { askForKey } from "./sign-in.js";

let key = recall("key") ?? "";

export const usesKey = () => key !== "";

/** Reading changes nothing, so a request that is lost is sent once more. Nulls are left out. */
export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null);
  const read = () => call(`${path}?${new URLSearchParams(given)}`);
  return read().catch((error) => (error.mayPass ? read() : Promise.reject(error)));
}

export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

async function call(path, options = {}) {
  let response = await send(path, options);
  while (response.status === 401) {
    key = await askForKey({ refused: usesKey() });
    remember("key", key);
    response = await send(path, options);
  }
  const text = await response.text().catch(unreachable);
  if (response.ok) return JSON.parse(text, keepLargeIntegers);
  const isOurs = response.headers.get("Content-Type") === "application/json";
  const message = isOurs ? JSON.parse(text).detail : `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

function send(path, options) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const headers = key ? { "X-API-Key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
  return fetch(path, { ...options, headers, cache: "no-store" }).catch(unreachable);
}

function unreachable() {
  const message = "The server cannot be reached. Your work is kept: try again in a moment.";
  throw Object.assign(new Error(message), { mayPass: true });
}

/** SQLite's integers have 64 bits, and a JavaScript number would round them. */
function keepLargeIntegers(_, value, { source = "" } = {}) {
  return /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? BigInt(source) : value;
}
