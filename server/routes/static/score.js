// The episode's score, the bars of one query, and a square for each step.

import { byId, counted, element, fill } from "./dom.js";
import { placeOf } from "./result.js";
import { GAIN_RULE, rulesOf } from "./rules.js";

const UNCHECKED = ["Columns", "Rows", "Values"].map((name) => ({ name, share: 0, remark: "", state: "partial" }));

/** The large number is always the episode's: that of each question's best query, in equal shares. */
export function showScore(episode) {
  const { turns, done, latest, isSecret } = episode;
  const total = turns.reduce((sum, { score }) => sum + score, 0) / latest.turn_count;
  byId("score").classList.toggle("ungraded", !turns.some(({ best }) => best));
  byId("score").classList.toggle("correct", episode.solved === latest.turn_count);
  byId("score-title").textContent = done ? "Final score" : "Score";
  byId("total").textContent = isSecret ? "?" : (latest.final_score ?? total).toFixed(2);
  byId("score-note").textContent = latest.turn_count > 1 ? dialogueNote(episode) : scoreNote(episode);
}

function dialogueNote({ latest, isSecret }) {
  return isSecret ? "Hidden until the last answer" : `Each question is 1/${latest.turn_count} of it`;
}

function scoreNote({ turns: [{ best }], task, mode, done }) {
  if (mode === "exam" && !done) return "Hidden until you answer";
  if (mode === "exam") return best ? `The answer: step ${best.number}` : "No answer was given";
  if (best) return `Best query${done ? "" : " so far"}: step ${best.number}`;
  return done ? `No ${task.kind === "write" ? "write" : "query"} was run` : rulesOf(task).unscored;
}

/** Show the last graded step among the first `count`, if it was for the same question as the last of them. */
export function showChecks({ steps }, count) {
  const step = steps.slice(0, count).findLast(({ review, turn }) => review && turn === steps[count - 1].turn);
  fill(byId("bars"), (step?.review.checks ?? UNCHECKED).flatMap(checkNodes));
  const score = step?.observation.reward_breakdown.total_reward.toFixed(2);
  byId("checked").textContent = step ? `${placeOf(step)} alone scored ${score}` : "";
  byId("bars-note").textContent = step?.observation.miss ? barsNote(step) : "";
}

/** Say why the score, and its three parts in the transcript, are lower than the bars. */
function barsNote({ observation, review }) {
  const [columns, rows, values] = review.checks.map(({ state }) => state === "right");
  const hasGreen = columns || rows || values;
  return [
    hasGreen && "Green is right on this data.",
    "The score and any percentage count the hidden data too.",
    observation.faulty_query ? GAIN_RULE : hasGreen && !values && "Wrong values scale every part of the score down.",
  ]
    .filter(Boolean)
    .join(" ");
}

function checkNodes({ name, share, remark, state }) {
  const filled = element("div");
  filled.style.width = `${100 * share}%`;
  const meter = { role: "meter", "aria-label": name, "aria-valuemax": 1, "aria-valuenow": share };
  return [
    element("span", {}, name),
    element("div", { class: `bar ${state}`, ...meter, "aria-valuetext": remark }, filled),
    element("span", { class: `remark ${state}` }, remark),
  ];
}

/** Those of the question that is being asked. */
export function showSteps({ turns, task, latest, done }, onPick) {
  byId("steps-left").textContent = done ? "Episode over" : `${counted(latest.steps_left, "step")} left`;
  const { steps } = turns.at(-1);
  const unplayed = Array.from({ length: task.steps_left - steps.length }, () =>
    element("li", { "aria-hidden": true }),
  );
  fill(byId("steps"), [...stepSquares(steps, onPick), ...unplayed]);
}

export const stepSquares = (steps, onPick) =>
  steps.map(({ number, reply, observation }) => {
    const kind = observation.correct ? "correct" : observation.error !== null && "failed";
    const title = `Step ${number}: ${reply.slice(0, 80)}`;
    const attributes = { class: kind, title, "aria-label": title, click: () => onPick(number) };
    return element("li", {}, element("button", attributes, number));
  });

export function markStep(number) {
  for (const button of document.querySelectorAll(".steps li button")) {
    button.setAttribute("aria-current", button.textContent === String(number));
  }
}
