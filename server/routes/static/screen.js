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
    byId("result").scrollIntoView({ block: "nearest" });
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

/** Where they do not all fit, a new question wins over the score, and that over the result. */
export function bringStepIntoView({ turn, observation }) {
  const { reward_breakdown, stop_reason } = observation;
  if (observation.turn > turn) return byId("question").parentElement.scrollIntoView({ block: "nearest" });
  byId("output").scrollIntoView({ block: "nearest" });
  if (reward_breakdown || stop_reason) byId("score").scrollIntoView({ block: "nearest" });
}
