// What the visitor can do.

import { addressOf, readAddress } from "./address.js";
import { byId, notify } from "./dom.js";
import { clearEditor, focusEditor, insertName, readSql, showDraft, suggestTable, takeBack } from "./editor.js";
import { Episode } from "./episode.js";
import { firstTask, showChoice, taskAfter } from "./picker.js";
import { turnNews } from "./question.js";
import { sqlOf, spoken } from "./result.js";
import { showSchema } from "./schema.js";
import { bringStepIntoView, redraw, showGame, showOutage, showStep } from "./screen.js";
import { keepTries, triesOf } from "./work.js";

const BASELINE_PAUSE_MS = 700; // long enough to see each step land

/** The visitor's episode, and the one on screen, which is either that or the baseline's. */
let own = null;
let shown = null;
let queue = Promise.resolve();
let waiting = 0;
/** The visitor's action that awaits its reply. */
let pending = null;

const isSame = (action, other) => JSON.stringify(action) === JSON.stringify(other);

/** Do one thing at a time, so that replies cannot cross. */
function inTurn(work) {
  byId("game").setAttribute("aria-busy", ++waiting > 0);
  notify("");
  queue = queue
    .then(work)
    .catch((error) => notify(error.message))
    .finally(() => {
      byId("game").setAttribute("aria-busy", --waiting > 0);
      // After a failure the menus go back. While the visitor is still changing them, they stay.
      if (own && !waiting) showChoice(own);
    });
  return queue;
}

/** Go to a task, and to the work done on it. `findChoice(current)` gives reset's options. */
export function choose(findChoice) {
  const mode = byId("mode").value;
  return inTurn(async () => {
    const isFirst = own === null;
    try {
      await open({ mode, ...(await findChoice(own?.task)) });
    } finally {
      if (own && addressOf(own) !== location.hash) {
        history[isFirst ? "replaceState" : "pushState"](null, "", addressOf(own));
      }
    }
  });
}

/** Go where the address says, as after a reload or Back. If the server fails, the address stays. */
export function follow() {
  const { hash } = location;
  return inTurn(async () => {
    let fault;
    try {
      if (hash) fault = await openAddress(hash);
    } catch (error) {
      return showOutage(error, follow);
    }
    if (!own) await openFirstTask();
    showGame();
    // A notice fades, so it waits for the task that is shown instead.
    if (fault && own) notify(fault);
    if (own && waiting === 1) history.replaceState(null, "", addressOf(own));
  });
}

/** Returns why a link names no task, if it names none. Only an error that may pass is thrown. */
async function openAddress(hash) {
  try {
    await open(readAddress(hash));
  } catch (error) {
    if (error.mayPass) throw error;
    return error.message;
  }
}

/** If this fails there is no address to keep, so the menus are left to pick another. */
async function openFirstTask() {
  try {
    await open({ mode: byId("mode").value, ...(await firstTask({ split: byId("split").value })) });
  } catch (error) {
    notify(error.message);
  }
}

export const next = () => choose(taskAfter);

/** Start the task again. The steps so far are kept as the last try. */
export const retry = () => inTurn(() => replaceTry([]));

export const restoreLastTry = () =>
  inTurn(() => replaceTry(triesOf(own.task.task_id, own.mode).lastTry));

export const leaveBaseline = () => inTurn(() => open(own.choice));

export function editStep(step) {
  takeBack(sqlOf(step), own.steps.map(sqlOf));
}

export function editFaultyQuery() {
  takeBack(own.task.faulty_query, own.steps.map(sqlOf));
}

export function submit(actionType) {
  if (readSql()) return play(actionType, readSql());
  notify(`${turnNews(shown)}Write a query first. No step was spent.`);
  focusEditor();
}

export const playBaseline = () =>
  own &&
  inTurn(async () => {
    shown = Object.assign(await Episode.start(own.choice), { isBaseline: true });
    await redraw(shown);
    // It gives way as soon as the visitor does anything else.
    while (!shown.done && waiting === 1) {
      await shown.step(await shown.baselineReply());
      await showNewStep();
      if (!shown.done) await new Promise((resolve) => setTimeout(resolve, BASELINE_PAUSE_MS));
    }
  });

async function play(action_type, action_description) {
  const action = { action_type, action_description };
  if (!own || isSame(action, pending)) return;
  if (pending) return notify("The last step was still running, so this one was not sent.");
  const { task_id } = own.task;
  pending = action;
  await inTurn(async () => {
    if (own.task.task_id !== task_id) return notify("The task changed first. No step was spent.");
    if (shown !== own) await open(own.choice);
    if (own.done) return notify("This episode is over. Press Try again, or Next task.");
    const last = own.steps.at(-1);
    if (isSame(action, last?.action) && !mayDiffer(last)) {
      showStep(own, last.number);
      bringStepIntoView(last);
      return notify(`${turnNews(own)}That is the same as your last step, so no step was spent.`);
    }
    await own.step(action);
    keepTries(own, { actions: own.actions });
    // A second press would otherwise send the same SQL for the next question.
    if (!own.turns.at(-1).steps.length && readSql() === action_description) clearEditor();
    await showNewStep();
  });
  pending = null;
}

/** The same SQL may be right for the next question, and the translator, which is a model, may vary. */
const mayDiffer = (step) =>
  (step.observation.turn > step.turn && sqlOf(step) !== null) || step.observation.error?.kind === "translator";

async function showNewStep() {
  if (turnNews(shown)) notify(turnNews(shown).trim());
  byId("spoken").textContent = spoken(shown.steps.at(-1));
  const drawn = redraw(shown);
  bringStepIntoView(shown.steps.at(-1));
  await drawn;
}

async function open(choice) {
  const actionsOf = ({ task_id }) => triesOf(task_id, choice.mode).actions;
  let episode = await Episode.start(choice, actionsOf(choice));
  // Which task a draw or a short id gives is known only from the reply.
  if (episode.task.task_id !== choice.task_id && actionsOf(episode.task).length) {
    episode = await Episode.start(episode.choice, actionsOf(episode.task));
  }
  if (episode.task.task_id !== own?.task.task_id) {
    const tables = await episode.tables();
    showSchema(tables, { onLook: play, onName: insertName });
    suggestTable(tables.at(-1)?.sql_name ?? "sqlite_master", episode.task.kind);
  }
  own = shown = episode;
  showDraft(own);
  await redraw(own);
}

async function replaceTry(actions) {
  const replaced = own.actions;
  own = shown = await Episode.start(own.choice, actions);
  keepTries(own, { actions, ...(replaced.length && { lastTry: replaced }) });
  await redraw(own);
}
