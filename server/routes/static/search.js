// The task box: it lists a split, or finds tasks by their words, id or link. Only a pick changes the task.

import { readLink } from "./address.js";
import { get } from "./api.js";
import { byId, element } from "./dom.js";
import { recentTasks } from "./work.js";

const TYPING_PAUSE_MS = 150;
const ENOUGH = 30;
const [box, popup, list, status] = ["task", "found", "found-list", "found-status"].map(byId);

let currentFilters, onPick;
/** The search on show. One that is no longer this stops asking the server. */
let search = null;
let optionCount = 0;

export function setUpSearch(filters, pick) {
  [currentFilters, onPick] = [filters, pick];
  box.oninput = () => begin(TYPING_PAUSE_MS);
  box.onclick = () => search || begin(0);
  box.onblur = close;
  box.onkeydown = onKey;
  popup.onmousedown = (event) => event.preventDefault(); // the box keeps the focus
}

function onKey(event) {
  if (event.isComposing) return;
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (move && search) {
    const options = [...list.children];
    highlight(options[Math.max(options.indexOf(highlighted()) + move, 0)] ?? highlighted());
  } else if (move) {
    begin(0);
  } else if (event.key === "Enter") {
    if (!search) begin(0);
    else if (highlighted()) highlighted().click();
    else search.takesFirst = true; // it was pressed before any match had come
  } else if (event.key === "Escape") {
    close();
  } else {
    return;
  }
  event.preventDefault();
}

const highlighted = () => list.querySelector("[aria-selected=true]");

function highlight(option) {
  if (!option) return;
  highlighted()?.setAttribute("aria-selected", false);
  option.setAttribute("aria-selected", true);
  box.setAttribute("aria-activedescendant", option.id);
  option.scrollIntoView({ block: "nearest" });
}

function close() {
  search = null;
  popup.hidden = true;
  list.replaceChildren();
  box.setAttribute("aria-expanded", false);
  box.removeAttribute("aria-activedescendant");
}

function begin(pause) {
  close();
  const link = readLink(box.value.trim());
  const text = link?.task_id ?? box.value.trim();
  const mine = (search = { query: { ...currentFilters(), text }, start: 0, mode: link?.mode });
  popup.hidden = false;
  box.setAttribute("aria-expanded", true);
  status.textContent = "Searching…";
  if (!mine.query.text) add(recentTasks().map((task) => taskOption(task, task.mode, "Your work")));
  setTimeout(() => goOn(mine), pause);
}

/** The server reads a large split a part at a time, so ask until there is a page of matches. */
async function goOn(mine) {
  try {
    for (let count = 0; search === mine && mine.start !== null && count < ENOUGH; ) {
      const { tasks, resume, total } = await get("web/search", { ...mine.query, start: mine.start });
      if (search !== mine) return;
      mine.start = resume;
      count += tasks.length;
      status.textContent = `Searching… ${Math.floor((100 * resume) / total)}%`;
      add(tasks.map((task) => taskOption(task, mine.mode, "The link's task")));
      if (mine.takesFirst) highlighted()?.click();
    }
    if (search !== mine) return;
    const kind = mine.query.difficulty ? `${mine.query.difficulty} task` : "task";
    status.textContent = list.children.length ? "" : `No ${kind} has all those words, or that id.`;
    if (mine.start !== null) add([moreOption(mine)]);
  } catch (error) {
    if (search === mine) status.textContent = error.message;
  }
}

function add(options) {
  list.append(...options);
  if (!highlighted()) highlight(options[0]);
}

const option = (click, ...children) =>
  element("li", { role: "option", id: `found-${optionCount++}`, click }, ...children);

/** A task that was worked on, or linked to, opens in that `mode`, and `origin` says why. */
function taskOption({ task_id, question, difficulty, kind }, mode, origin) {
  const pick = () => {
    box.value = "";
    close();
    if (matchMedia("(pointer: coarse)").matches) box.blur(); // which puts the keyboard away
    onPick({ task_id, ...(mode && { mode }) });
  };
  const tags = element(
    "p",
    { class: "tags" },
    element("span", { class: `level ${difficulty}` }, difficulty),
    kind && kind !== "question" ? element("span", { class: "level kind" }, kind) : null,
    element("span", {}, task_id),
    mode ? element("small", {}, `${origin}, in ${mode} mode`) : null,
  );
  return option(pick, tags, element("p", { class: "words" }, question));
}

function moreOption(mine) {
  const more = option(() => {
    more.remove();
    status.textContent = "Searching…";
    goOn(mine);
  }, element("b", {}, "Show more"));
  return more;
}
