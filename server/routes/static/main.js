// Connects the controls to the game, and starts the first episode.

import { setUpAddress } from "./address.js";
import { get } from "./api.js";
import { byId, notify } from "./dom.js";
import { ignoreDoubleClicks } from "./double-click.js";
import { setUpEditor } from "./editor.js";
import * as game from "./game.js";
import { firstTask, setUpPicker } from "./picker.js";
import { setUpResult } from "./result.js";
import { setUpSchema } from "./schema.js";
import { setUpSnippet } from "./snippet.js";
import { setUpTabs } from "./tabs.js";
import { setUpTheme } from "./theme.js";
import { setUpTranscript } from "./transcript.js";

/** For a button that vanishes when pressed, and must not take the focus with it. */
const thenToQuestion = (act) => async () => {
  await act();
  // On a touch screen the editor would bring up the keyboard, over the question.
  byId(matchMedia("(pointer: coarse)").matches ? "question" : "sql").focus({ preventScroll: true });
  byId("question").parentElement.scrollIntoView({ block: "nearest" });
};

async function main() {
  setUpTheme();
  setUpTabs();
  setUpSnippet();
  setUpSchema();
  setUpResult({ onEdit: game.editStep });
  setUpEditor({ onRun: () => game.submit("query"), onAnswer: () => game.submit("answer") });
  ignoreDoubleClicks(byId("game"));

  const setup = await get("web/setup");
  setUpAddress(setup.mode);
  setUpPicker(setup, game.choose);
  setUpTranscript(setup.tokenizer);
  byId("baseline").onclick = game.playBaseline;
  byId("retry").onclick = byId("start-over").onclick = thenToQuestion(game.retry);
  byId("edit-faulty").onclick = game.editFaultyQuery;
  byId("next").onclick = thenToQuestion(game.next);
  byId("restore-try").onclick = thenToQuestion(game.restoreLastTry);
  byId("leave-baseline").onclick = thenToQuestion(game.leaveBaseline);
  window.onhashchange = () => location.hash && game.follow();

  let complaint = "";
  if (location.hash) {
    await game.follow();
    complaint = byId("notice").textContent;
  }
  if (!game.hasEpisode()) await game.choose(() => firstTask({ split: setup.split }));
  if (complaint) notify(complaint);
  byId("game").hidden = false;
}

main()
  .catch((error) => notify(error.message))
  .finally(() => byId("loading").remove());
