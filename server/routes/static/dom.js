// Every node is built here, and strings only ever become text.

export const byId = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child !== null));
  return node;
}

/** As `replaceChildren`, for more nodes than a call can take as arguments. */
export function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
  return parent;
}

export const counted = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

let noticeTimer;

export function notify(message) {
  byId("notice").textContent = message;
  clearTimeout(noticeTimer);
  if (message) noticeTimer = setTimeout(() => notify(""), 10_000);
}
