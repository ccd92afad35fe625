// Connects the controls to the game, and starts the first episode.

import { setUpAddress } from "./address.js";
import { get } from "./api.js";
import { byId } from "./dom.js";
import { ignoreDoubleClicks } from "./double-click.js";
import { setUpEditor } from "./editor.js";
import * as game from "./game.js";
import { setUpPicker } from "./picker.js";
import { setUpResult } from "./result.js";
import { setUpSchema } from "./schema.js";
import { revealQuestion, showOutage } from "./screen.js";
import { setUpSnippet } from "./snippet.js";
import { setUpTabs } from "./tabs.js";
import { setUpTheme } from "./theme.js";
import { setUpTranscript } from "./transcript.js";

let isMoving = false;

/** For a button that vanishes when pressed. It must not count twice, or take the focus with it. */
const thenToQuestion = (act) => async () => {
  if (isMoving) return;
  isMoving = true;
  await act();
  isMoving = false;
  // On a touch screen the editor would bring up the keyboard, over the question.
  byId(matchMedia("(pointer: coarse)").matches ? "question" : "sql").focus({ preventScroll: true });
  revealQuestion();
};

function main() {
  setUpTheme();
  setUpTabs();
  setUpSnippet();
  setUpSchema();
  setUpResult({ onEdit: game.editStep });
  setUpEditor({ onRun: () => game.submit("query"), onAnswer: () => game.submit("answer") });
  ignoreDoubleClicks(byId("game"));
  byId("baseline").onclick = game.playBaseline;
  byId("retry").onclick = byId("start-over").onclick = thenToQuestion(game.retry);
  byId("edit-faulty").onclick = game.editFaultyQuery;
  byId("next").onclick = thenToQuestion(game.next);
  byId("restore-try").onclick = thenToQuestion(game.restoreLastTry);
  byId("leave-baseline").onclick = thenToQuestion(game.leaveBaseline);
  return connect();
}

async function connect() {
  let setup;
  try {
    setup = await get("web/setup");
  } catch (error) {
    return showOutage(error, connect);
  }
  setUpAddress(setup.mode);
  setUpPicker(setup, game.choose);
  setUpTranscript(setup.tokenizer);
  window.onhashchange = () => location.hash && game.follow().then(revealQuestion);
  await game.follow();
}

main().finally(() => byId("loading").remove());
