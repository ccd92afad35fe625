// What is redrawn when an episode changes.

import { byId, counted } from "./dom.js";
import { showEnding, showQuestion } from "./question.js";
import { showResult } from "./result.js";
import { markStep, showChecks, showScore, showSteps } from "./score.js";
import { showSnippet } from "./snippet.js";
import { showTranscript } from "./transcript.js";
import { triesOf } from "./work.js";

export async function redraw(episode) {
  const { task, mode, steps, done, isBaseline } = episode;
  const { lastTry } = triesOf(task.task_id, mode);
  byId("watching").hidden = !isBaseline;
  byId("start-over").hidden = isBaseline || done || !steps.length;
  byId("last-try").hidden = isBaseline || !lastTry.length;
  byId("last-try-size").textContent = counted(lastTry.length, "step");
  const onPick = (number) => {
    showStep(episode, number);
    bringResultIntoView();
  };
  showQuestion(episode, onPick);
  showEnding(episode);
  showScore(episode);
  showSteps(episode, onPick);
  showStep(episode, steps.length);
  showSnippet(episode);
  try {
    showTranscript(await episode.transcript());
  } catch (error) {
    showTranscript([]); // the one on screen is of other steps
    throw error;
  }
}

export function showStep(episode, number) {
  showResult(episode.steps[number - 1]);
  showChecks(episode, number);
  markStep(number);
}

const reveal = (node) => node?.scrollIntoView({ block: "nearest" });

export const revealQuestion = () => reveal(byId("question"));

/** Where they do not all fit, a new question wins over the result, and that over the score. */
export function bringStepIntoView({ turn, observation }) {
  if (observation.reward_breakdown || observation.stop_reason) reveal(byId("score"));
  bringResultIntoView();
  if (observation.turn > turn) revealQuestion();
}

/** The rows come into view, unless that would push out the verdict and its reason above them. */
function bringResultIntoView() {
  reveal(byId("outcome"));
  reveal(byId("output").querySelector(".ending:not([hidden]), .caption"));
}

export function showGame() {
  byId("outage").hidden = true;
  byId("game").hidden = false;
}

/** Stand in for the game while the server cannot give the task that the address names. */
export function showOutage(error, tryAgain) {
  byId("game").hidden = true;
  byId("outage").hidden = false;
  byId("outage-cause").textContent = error.message;
  byId("reconnect").focus();
  byId("reconnect").onclick = () => {
    byId("outage-cause").textContent = "Trying again…";
    byId("reconnect").onclick = null;
    tryAgain();
  };
}
