// Calls to the server. Paths are relative to the page, so a proxy may put a prefix before them.

import { recall, remember } from "./memory.js";
import { askForKey } from "./sign-in.js";

const TRIES = 3;
const PAUSE_SECONDS = 0.5;
const LONGEST_PAUSE_SECONDS = 5;

/** For each object that the server has sent, its numbers as they were written. */
const spellings = new WeakMap();

let key = recall("key") ?? "";

export const usesKey = () => key !== "";

/** Reading changes nothing, so a request that fails is sent again. Nulls are left out. */
export function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== null);
  return retried(() => call(`${path}?${new URLSearchParams(given)}`));
}

export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

/** Do `work` again after an error that `mayPass`, once its `pause` in seconds is over. */
export async function retried(work) {
  for (let left = TRIES - 1; ; left--) {
    try {
      return await work();
    } catch (error) {
      if (!error.mayPass || !left) throw error;
      await new Promise((resolve) => setTimeout(resolve, 1000 * (error.pause ?? 0)));
    }
  }
}

async function call(path, options = {}) {
  let response = await send(path, options);
  while (response.status === 401) {
    key = await askForKey({ refused: usesKey() });
    remember("key", key);
    response = await send(path, options);
  }
  const text = await response.text().catch(unreachable);
  if (response.ok) return JSON.parse(text, noteSpelling);
  throw failure(response, text);
}

function failure({ status, headers }, text) {
  // A proxy's JSON has no detail.
  const detail = headers.get("Content-Type") === "application/json" && JSON.parse(text || "{}").detail;
  const error = Object.assign(new Error(detail || `The server answered ${status}.`), { status });
  if (status < 500 && status !== 429) return error;
  const pause = Math.min(Number(headers.get("Retry-After")) || PAUSE_SECONDS, LONGEST_PAUSE_SECONDS);
  return Object.assign(error, { mayPass: true, pause });
}

function send(path, options) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const headers = key ? { "X-API-Key": String.fromCharCode(...new TextEncoder().encode(key)) } : {};
  return fetch(path, { ...options, headers, cache: "no-store" }).catch(unreachable);
}

function unreachable() {
  const message = "The server cannot be reached. Your work is kept: try again in a moment.";
  throw Object.assign(new Error(message), { mayPass: true, pause: PAUSE_SECONDS });
}

function noteSpelling(name, value, { source } = {}) {
  if (typeof value === "number") spellings.set(this, (spellings.get(this) ?? new Map()).set(name, source));
  return value;
}

/** Spell a number as the server did. JavaScript would make 649 of 649.0, and round a 64-bit integer. */
export const spelling = (object, name) => spellings.get(object)?.get(name) ?? String(object[name]);
