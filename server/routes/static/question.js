// What is being asked, how a dialogue's earlier questions went, and the verdict at the end.

import { SQL, coloured } from "./colour.js";
import { byId, counted, element, fill } from "./dom.js";
import { GAIN_RULE, rulesOf } from "./rules.js";
import { stepSquares } from "./score.js";

/** The task and turn whose question is on show. */
let onShow = null;

export function showQuestion(episode, onPick) {
  const { task, mode, turns, latest } = episode;
  byId("level").className = `level ${task.difficulty}`;
  byId("level").textContent = task.difficulty;
  const kind = task.turn_count > 1 ? `question ${latest.turn + 1} of ${task.turn_count}` : task.kind;
  Object.assign(byId("kind"), { hidden: kind === "question", textContent: kind });
  byId("task-id").textContent = task.task_id;
  byId("spider-credit").hidden = !/^spider-(train|others|dev|test)\//.test(task.task_id);
  byId("not-kept").hidden = task.kind !== "write";
  showRules(task, mode);
  // Once it is over, the last question has its line too.
  const over = task.turn_count === 1 ? [] : episode.done ? turns : turns.slice(0, -1);
  fill(byId("earlier"), over.map((turn) => turnLine(turn, episode.isSecret, onPick))).hidden = !over.length;
  byId("question").classList.toggle("unseen", over.length === task.turn_count);

  // While the question stays, so do an open hint and selected text.
  const place = `${task.task_id} ${latest.turn} ${latest.task_description}`;
  if (place === onShow) return;
  onShow = place;
  showAsked(turns.at(-1).asked);
  showFault(task);
}

function showRules(task, mode) {
  const rules = rulesOf(task);
  byId("verb").textContent = rules.verb;
  byId("rules").textContent = task.faulty_query ? `${rules[mode]} ${GAIN_RULE}` : rules[mode];
  byId("hidden-rule").textContent = rules.hidden;
  byId("answer").title = `${rules.answer} (Ctrl+Shift+Enter)`;
}

function showAsked(asked) {
  // What follows the first sentence is about the answer's form, and is set lighter.
  const [, question, rest] = asked.task_description.match(/^([^]*?(?:[?.](?= [A-Z])|$))([^]*)/);
  byId("question").replaceChildren(question, element("span", {}, rest));
  byId("hint-text").textContent = asked.hint ?? "";
  Object.assign(byId("hint"), { hidden: !asked.hint, open: false });
  const notes = [asked.now && `Current date: ${asked.now}`, asked.evidence && `Evidence: ${asked.evidence}`];
  const evidence = notes.filter(Boolean).join(" · ");
  Object.assign(byId("evidence"), { hidden: !evidence, textContent: evidence });
}

function showFault({ faulty_query: sql, faulty_result: result }) {
  byId("fault").hidden = sql === null;
  fill(byId("faulty-query"), coloured(sql ?? "", SQL));
  byId("faulty-result").textContent = result ?? "";
  byId("faulty-result").classList.toggle("problem", result?.startsWith("Error: ") === true);
}

/** A sentence on how the last question ended, until the next has a step. It ends in a space. */
export function turnNews(episode) {
  const [ended, current] = episode?.turns.slice(-2) ?? [];
  if (!current || current.steps.length || episode.done) return "";
  const verdict = episode.isSecret ? "is answered" : ended.isCorrect ? "is correct" : "is not correct";
  const { turn } = episode.latest;
  return `Question ${turn} ${ended.ranOut ? "ran out of steps" : verdict}, and question ${turn + 1} begins. `;
}

function turnLine({ asked, steps, score, isCorrect, ranOut }, isSecret, onPick) {
  const verdict = isCorrect ? "Correct" : ranOut ? "Out of steps" : "Not correct";
  const outcome = isSecret && !ranOut ? "?" : `${verdict}, ${score.toFixed(2)}`;
  return element(
    "li",
    {},
    element("p", {}, asked.task_description),
    element("div", { class: "steps" }, element("ol", { "aria-label": "Its steps" }, ...stepSquares(steps, onPick))),
    element("b", { class: !isSecret && (isCorrect ? "right" : "wrong") }, outcome),
  );
}

export function showEnding({ done, latest, steps, solved, isBaseline }) {
  byId("ending").hidden = !done;
  if (!done) return;
  const isSolved = solved === latest.turn_count;
  const miss = latest.truncated ? "Out of steps." : "Not correct.";
  const title = latest.turn_count > 1 ? `${solved} of ${latest.turn_count} correct.` : miss;
  const player = isBaseline ? "The baseline" : "You";
  byId("retry").hidden = Boolean(isBaseline);
  byId("ending").classList.toggle("correct", isSolved);
  byId("ending-title").textContent = isSolved ? "Correct!" : title;
  byId("ending-text").textContent =
    `${player} scored ${latest.final_score.toFixed(2)} in ${counted(steps.length, "step")}.`;
}
