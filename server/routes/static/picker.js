// The split, difficulty and mode menus.

import { get } from "./api.js";
import { byId, counted, element, fill } from "./dom.js";
import { setUpSearch } from "./search.js";

const [split, difficulty, mode] = ["split", "difficulty", "mode"].map(byId);

/** For each split, the task last played there, to which its menu entry goes back. */
const lastPlayed = new Map();

const splitOf = ({ task_id }) => task_id.slice(0, task_id.indexOf("/"));
const filters = () => ({ split: split.value, difficulty: difficulty.value || null });

/** `onChoose` takes a function from the current task to reset's options, and runs it in its turn. */
export function setUpPicker(setup, onChoose) {
  const options = Object.entries(setup.splits).map(([name, size]) =>
    element("option", { value: name, title: counted(size, "task") }, name),
  );
  fill(split, options).value = setup.split;
  mode.value = setup.mode;
  split.onchange = difficulty.onchange = () => {
    const wanted = filters();
    onChoose(() => {
      const last = lastPlayed.get(wanted.split);
      const fits = last && [null, last.difficulty].includes(wanted.difficulty);
      return fits ? { task_id: last.task_id } : firstTask(wanted);
    });
  };
  mode.onchange = () => onChoose((task) => (task ? { task_id: task.task_id } : firstTask(filters())));
  byId("random").onclick = () => onChoose(filters);
  setUpSearch(filters, (choice) => onChoose(() => choice));
}

export const firstTask = async (query) => ({ task_id: (await get("web/next", query)).task_id });

export const taskAfter = (task) =>
  firstTask({ ...filters(), split: splitOf(task), after: task.task_id });

/** Make the menus show the episode that is being played, however it was chosen. */
export function showChoice(episode) {
  lastPlayed.set(splitOf(episode.task), episode.task);
  split.value = splitOf(episode.task);
  if (difficulty.value !== episode.task.difficulty) difficulty.value = "";
  mode.value = episode.mode;
}
