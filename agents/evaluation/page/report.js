"use strict";

const byId = (id) => document.getElementById(id);
const { rule, samples, episodes, texts } = JSON.parse(byId("data").textContent);

const PAGE = 100;
const OUTCOMES = {
  "Any outcome": () => true,
  "Correct": (episode) => outcomeOf(episode) === "correct",
  "Wrong": (episode) => outcomeOf(episode) === "wrong",
  "Rules disagree": (episode) => new Set(Object.values(episode.verdicts ?? {})).size > 1,
  "With a mistake": (episode) => episode.steps.some(([, , , mistake]) => mistake),
  "Failed": (episode) => outcomeOf(episode) === "failed",
};

let matches = [];

// Strings become text nodes here, and nothing in this file parses HTML.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function outcomeOf(episode) {
  if (episode.failure) return "failed";
  return episode.verdicts[rule] ? "correct" : "wrong";
}

function labelsOf(episode) {
  const sample = samples > 1 && `sample ${episode.sample}`;
  const notes = [sample, episode.difficulty].filter(Boolean);
  return [element("code", "", episode.task_id), ...notes.map((note) => element("span", "", note))];
}

function rowOf(episode) {
  const outcome = outcomeOf(episode);
  const label = outcome === "wrong" ? `wrong · ${episode.score.toFixed(2)}` : outcome;
  const row = element(
    "button",
    "row",
    element("span", "meta", ...labelsOf(episode), element("span", `badge ${outcome}`, label)),
    element("span", "question", episode.question),
  );
  row.addEventListener("click", () => {
    byId("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
    row.setAttribute("aria-current", "true");
    show(episode);
  });
  return row;
}

function show(episode) {
  const { failure, verdicts, prompt, steps } = episode;
  const badges = Object.entries(verdicts ?? {}).map(([name, right]) =>
    element("span", `badge ${right ? "correct" : "wrong"}`, `${right ? "✓" : "✗"} ${name}`),
  );
  const ending = !failure && `score ${episode.score.toFixed(3)} · ${episode.stop_reason}`;
  const messages = prompt.map(([role, text]) =>
    element("div", "step", element("small", "", role), element("pre", "", texts[text])),
  );
  const parts = [
    element("div", "meta", ...labelsOf(episode)),
    element("h3", "", episode.question),
    element("div", "meta", ...badges, ending),
    failure && element("p", "notice", element("strong", "", `${failure.kind}: `), failure.message),
    prompt.length && element("details", "", element("summary", "", "Prompt"), ...messages),
    ...steps.map(stepOf),
  ];
  byId("episode").replaceChildren(...parts.filter(Boolean));
  byId("episode").scrollTop = 0;
}

function stepOf([reply, response, reward, mistake], index) {
  return element(
    "div",
    "step",
    element("small", "", `Step ${index + 1}`, reward > 0 && ` · reward ${reward.toFixed(3)}`),
    element("pre", "reply", texts[reply]),
    texts[response] && element("pre", mistake ? "wrong" : "result", texts[response]),
  );
}

function showMore() {
  const list = byId("list");
  const shown = list.childElementCount;
  list.append(...matches.slice(shown, shown + PAGE).map(rowOf));
  byId("more").hidden = list.childElementCount >= matches.length;
}

function filter() {
  const hasOutcome = OUTCOMES[byId("outcome").value];
  const difficulty = byId("difficulty").value;
  const wanted = byId("search").value.trim().toLowerCase();
  const mentionsIt = ({ task_id, question, steps }) =>
    [task_id, question, ...steps.map(([reply]) => texts[reply])].some((text) =>
      text.toLowerCase().includes(wanted),
    );
  matches = episodes.filter(
    (episode) =>
      hasOutcome(episode) && (!difficulty || episode.difficulty === difficulty) && mentionsIt(episode),
  );
  byId("matches").textContent = `${matches.length.toLocaleString()} of ${episodes.length.toLocaleString()}`;
  byId("list").replaceChildren();
  byId("episode").replaceChildren(element("p", "quiet", "No episode matches."));
  showMore();
  byId("list").firstElementChild?.click();
}

for (const [name, test] of Object.entries(OUTCOMES)) {
  byId("outcome").add(new Option(`${name} (${episodes.filter(test).length.toLocaleString()})`, name));
}
for (const id of ["outcome", "difficulty", "search"]) byId(id).addEventListener("input", filter);
byId("more").addEventListener("click", showMore);
byId("list").addEventListener("keydown", (event) => {
  const { nextElementSibling, previousElementSibling } = event.target;
  const row = { ArrowDown: nextElementSibling, ArrowUp: previousElementSibling }[event.key];
  if (!row) return;
  event.preventDefault();
  row.focus();
  row.click();
});
filter();
