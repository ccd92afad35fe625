import { SQL, coloured } from "./colour.js";
import { byId, fill } from "./dom.js";
import { draftsOf, keepDrafts } from "./work.js";

const area = byId("sql");

/** The episode whose task the text belongs to. */
let owner = null;

export function setUpEditor({ onRun, onAnswer }) {
  area.oninput = () => changed();
  area.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    if (!event.repeat) (event.shiftKey ? onAnswer : onRun)();
  };
  byId("run").onclick = onRun;
  byId("answer").onclick = onAnswer;
  byId("restore-draft").onclick = restoreDraft;
  paint();
}

export const readSql = () => area.value.trim();

export const focusEditor = () => area.focus();

export function showDraft(episode) {
  owner = episode;
  const { draft, setAside } = draftsOf(owner.task.task_id);
  if (area.value !== draft) area.value = draft;
  byId("restore-draft").hidden = !setAside.length;
  paint();
}

/** Put an earlier query in the editor. A draft that is not among those `played` is set aside. */
export function takeBack(sql, played) {
  const { setAside, taken } = draftsOf(owner.task.task_id);
  if (!["", sql, taken, ...played].includes(readSql())) setAside.push(area.value);
  replaceText(sql, { setAside, taken: sql });
}

/** If the query that was taken back has been changed since, it is set aside in its turn. */
function restoreDraft() {
  const { setAside, taken } = draftsOf(owner.task.task_id);
  const draft = setAside.pop();
  if (!["", taken].includes(readSql())) setAside.unshift(area.value);
  replaceText(draft, { setAside });
}

function replaceText(text, more) {
  area.value = text;
  byId("restore-draft").hidden = !more.setAside.length;
  changed(more);
  area.focus();
}

export function clearEditor() {
  area.value = "";
  changed();
}

export function suggestTable(name, kind) {
  const example = kind === "write" ? `UPDATE ${name} SET … WHERE …` : `SELECT * FROM ${name} LIMIT 5`;
  area.placeholder = `Write SQL here, such as\n${example}`;
}

export function insertName(name) {
  const { selectionStart: start, selectionEnd: end, value } = area;
  const gap = /[^\s.(]/.test(value[start - 1] ?? " ") ? " " : "";
  area.setRangeText(gap + name, start, end, "end");
  area.focus();
  changed();
}

function changed(more = {}) {
  if (owner) keepDrafts(owner, { draft: area.value, ...more });
  paint();
}

function paint() {
  // A last line that is empty would have no height.
  fill(byId("coloured"), coloured(`${area.value}\n`, SQL));
}
