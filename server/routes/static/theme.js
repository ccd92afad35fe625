// The system's choice holds until a Space's `__theme` or the visitor says otherwise.

import { byId } from "./dom.js";
import { recall, remember } from "./memory.js";

export function setUpTheme() {
  const { dataset } = document.documentElement;
  const chosen = recall("theme") ?? new URLSearchParams(location.search).get("__theme");
  if (chosen === "light" || chosen === "dark") dataset.theme = chosen;
  byId("theme").onclick = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    dataset.theme = (dataset.theme ?? system) === "dark" ? "light" : "dark";
    remember("theme", dataset.theme);
  };
}
