// The page's address names a task and, unless it is the server's default, a mode: #school/12?mode=exam

const LONGEST_ID = 255;

let defaultMode;

export function setUpAddress(mode) {
  defaultMode = mode;
}

export function readAddress(hash) {
  const [, task, mode = defaultMode] = hash.match(/^#(.*?)(?:\?mode=(\w*))?$/);
  if (!["practice", "exam"].includes(mode)) throw new Error("The link's mode must be practice or exam.");
  const task_id = decoded(task);
  if (!task_id || task_id.length > LONGEST_ID) throw new Error("The link is damaged, and names no task.");
  return { task_id, mode };
}

/** The task and mode of a link that was pasted, whole or from its `#` on. Other text gives null. */
export function readLink(text) {
  const [, address] = text.match(/^\S*?(#\S+(?:\/|%2F)\S+?)[>)\].,]*$/) ?? [];
  try {
    return address ? readAddress(address) : null;
  } catch {
    return null;
  }
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return null;
  }
}

export function addressOf({ task, mode }) {
  const path = task.task_id.split("/").map(encodeURIComponent).join("/");
  return mode === defaultMode ? `#${path}` : `#${path}?mode=${mode}`;
}
