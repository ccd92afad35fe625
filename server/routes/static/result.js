// What one step gave: a table, a description or an error.

import { spelling } from "./api.js";
import { SQL, coloured } from "./colour.js";
import { byId, counted, element, fill } from "./dom.js";

let editStep;

export function setUpResult({ onEdit }) {
  editStep = onEdit;
}

/** A step's query, or null if it only looked at a table. */
export const sqlOf = ({ reply, observation }) =>
  observation.submitted_query ?? reply.match(/^(?:QUERY|ANSWER) ([^]*)/)?.[1] ?? null;

export const placeOf = ({ number, turn, observation }) =>
  observation.turn_count > 1 ? `Question ${turn + 1}, step ${number}` : `Step ${number}`;

export function showResult(step) {
  byId("welcome").hidden = step !== undefined;
  if (step === undefined) return byId("result").replaceChildren();
  const { reply, observation, review } = step;
  const sql = sqlOf(step);
  const score = observation.reward_breakdown?.total_reward.toFixed(2);
  const caption = element(
    "p",
    { class: "caption" },
    element("span", { class: "label" }, placeOf(step)),
    element("code", {}, sql === null ? reply : reply.split(" ", 1)[0]),
    score ? element("b", {}, `scored ${score}`) : null,
    element("span", { class: "aside" }, rowCount(observation)),
  );
  const parts = [caption, review?.explanation && reason(review.explanation), changes(step), body(step)];
  const outcome = fill(element("div", { id: "outcome" }), parts.filter(Boolean));
  fill(byId("result"), sql === null ? [outcome] : [outcome, queryOf(step)]);
}

function queryOf(step) {
  const text = fill(element("pre", { class: "text query" }), coloured(sqlOf(step), SQL));
  const edit = element("button", { class: "small", click: () => editStep(step) }, "Edit this query");
  return element("div", { class: "ran" }, text, edit);
}

const reason = ({ title, text }) =>
  element("p", { id: "reason", class: "reason" }, element("strong", {}, `${title}.`), ` ${text}`);

const areChanges = ({ kind, result_columns }) => kind === "write" && String(result_columns) === "table,change,row";

/** The first line of a write's response counts its changes in every table. */
function changes({ observation, response }) {
  if (!areChanges(observation)) return null;
  const summary = response.split("\n", 1)[0].replace(/:$/, ".");
  return element("p", { id: "changes", class: "changes" }, element("strong", {}, summary), " Nothing is kept.");
}

/** The step in a sentence, for a screen reader. */
export function spoken({ turn, observation, review }) {
  const score = observation.reward_breakdown?.total_reward.toFixed(2);
  return [
    observation.error?.message ?? rowCount(observation),
    review?.explanation?.title,
    score && `This query scores ${score}`,
    observation.turn > turn && `Next question: ${observation.task_description}`,
    `${counted(observation.steps_left, "step")} left`,
  ]
    .filter(Boolean)
    .join(". ");
}

function rowCount({ result_preview: rows, result_row_count: total }) {
  if (rows === null) return "";
  return (rows.length < total ? `first ${rows.length} of ` : "") + counted(total, "row");
}

function body({ observation, response }) {
  const { error, result_columns: columns, result_preview: rows } = observation;
  if (error) return element("pre", { class: "text problem" }, error.message);
  if (columns === null) return element("pre", { class: "text" }, response);
  if (areChanges(observation) && !rows.length) return null;
  const align = columns.map((name) => ({
    class: rows.some((row) => typeof row[name] === "number") && "numeric",
  }));
  const line = (tag, content) =>
    element("tr", {}, ...columns.map((name, n) => element(tag, align[n], content(name))));
  const table = element(
    "table",
    {},
    element("thead", {}, line("th", (name) => name)),
    element("tbody", {}, ...rows.map((row) => line("td", (name) => cell(row, name)))),
  );
  return element("div", { class: areChanges(observation) ? "grid wrapped" : "grid", tabindex: 0, role: "group", "aria-label": "Rows" }, table);
}

/** Quotes appear where text would otherwise pass for NULL or a number, or hide its spaces. */
function cell(row, name) {
  const value = row[name];
  if (value === null) return element("span", { class: "null" }, "NULL");
  if (typeof value === "number") return element("span", {}, spelling(row, name));
  const isAmbiguous = /^(NULL|-?\d+(\.\d+)?(e[-+]?\d+)?|)$/.test(value) || value !== value.trim();
  return element("span", {}, isAmbiguous ? `'${value}'` : value);
}
