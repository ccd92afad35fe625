// What a tab remembers across a reload. Where storage is denied or full, it lasts until the reload.

const held = new Map();

export function recall(name) {
  try {
    return held.has(name) ? held.get(name) : sessionStorage.getItem(`sql-env-${name}`);
  } catch {
    return null;
  }
}

export function remember(name, value) {
  held.set(name, value);
  try {
    sessionStorage.setItem(`sql-env-${name}`, value);
  } catch {
    // The page works without it.
  }
}
