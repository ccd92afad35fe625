// The visitor's work on each task. An episode is a function of its actions, so only those are kept.

import { recall, remember } from "./memory.js";

const RECENT_TASKS = 5;

const read = (name, otherwise) => JSON.parse(recall(name)) ?? otherwise;
const write = (name, value) => remember(name, JSON.stringify(value));

/** The editor's `draft`, the query last `taken` back into it, and the drafts `setAside` for such queries. */
export const draftsOf = (taskId) => read(`drafts-${taskId}`, { draft: "", taken: "", setAside: [] });

/** `actions` are those of the episode under way, and `lastTry` those of the one before. */
export const triesOf = (taskId, mode) => read(`${mode}-${taskId}`, { actions: [], lastTry: [] });

/** The tasks last worked on, newest first, each with its mode. */
export const recentTasks = () => read("recent", []);

export function keepDrafts(episode, changes) {
  const { task_id } = episode.task;
  write(`drafts-${task_id}`, { ...draftsOf(task_id), ...changes });
  noteRecent(episode);
}

export function keepTries(episode, changes) {
  const { task, mode } = episode;
  write(`${mode}-${task.task_id}`, { ...triesOf(task.task_id, mode), ...changes });
  noteRecent(episode);
}

function noteRecent({ task: { task_id, task_description: question, difficulty, kind }, mode }) {
  const others = recentTasks().filter((each) => each.task_id !== task_id);
  write("recent", [{ task_id, question, difficulty, kind, mode }, ...others].slice(0, RECENT_TASKS));
}
