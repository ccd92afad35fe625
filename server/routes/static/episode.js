// An episode as the page holds it. The server holds one episode for the tab, and whenever that may
// not be this one, step for step, it is reset and played again. So no step can count twice.

import { get, post, retried } from "./api.js";
import { recall, remember } from "./memory.js";

// The server has lost the episode, or holds other steps.
const OUT_OF_STEP = [404, 409, 410, 422];

// Each reset reuses the name, so a visitor holds one place on the server however long they play.
// It is stored only between pages, or a duplicated tab would take it too.
const bytes = crypto.getRandomValues(new Uint8Array(16));
const episode_id =
  recall("episode") || `web-${Array.from(bytes, (n) => n.toString(16).padStart(2, "0")).join("")}`;
addEventListener("pagehide", () => remember("episode", episode_id));
addEventListener("pageshow", () => remember("episode", ""));

/** The episode that the server is known to hold, if any. */
let onServer = null;

export class Episode {
  #steps = [];

  /** `choice` is reset's options. The `actions` are played at once. */
  static async start(choice, actions = []) {
    const episode = Object.assign(new Episode(), { choice, mode: choice.mode });
    await retried(() => episode.#replay(actions));
    return episode;
  }

  /** As in the transcript, an exam shows no verdict before its end. */
  get isSecret() {
    return this.mode === "exam" && !this.#steps.at(-1)?.observation.stop_reason;
  }

  /**
   * Each has its `number`, the `turn` that it was for, its `action`, that as a `reply` in the
   * transcript, the `response`, an `observation` and a `review`.
   */
  get steps() {
    return this.isSecret ? this.#steps.map(withoutVerdict) : this.#steps;
  }

  /** The questions asked so far. Each has the observation that `asked` it, and how it has gone. */
  get turns() {
    const { steps: all, latest, task } = this;
    return Array.from({ length: latest.turn + 1 }, (_, turn) => {
      const steps = all.filter((step) => step.turn === turn);
      const best = steps.reduce((best, step) => (scoreOf(step) > scoreOf(best) ? step : best), null);
      const asked = all.findLast((step) => step.turn < turn)?.observation ?? task;
      const isCorrect = best?.observation.correct === true;
      const ranOut = steps.length === task.steps_left && !isCorrect && !steps.at(-1).reply.startsWith("ANSWER");
      return { asked, steps, best, score: Math.max(scoreOf(best), 0), isCorrect, ranOut };
    });
  }

  get solved() {
    return this.turns.filter(({ isCorrect }) => isCorrect).length;
  }

  get actions() {
    return this.steps.map(({ action }) => action);
  }

  get latest() {
    return this.steps.at(-1)?.observation ?? this.task;
  }

  get done() {
    return this.latest.stop_reason !== null;
  }

  /** `action` is `{ action_type, action_description }`, or a model's reply as text. */
  step(action) {
    return retried(async () => {
      if (onServer !== this) return this.#replay([...this.actions, action]);
      onServer = null;
      this.#steps.push(await send(action, this.task, this.#steps));
      onServer = this;
    });
  }

  /** Nothing here changes until the server has taken every step. */
  async #replay(actions) {
    onServer = null;
    const { observation: task } = await post("reset", { ...this.choice, episode_id, view: "text" });
    const steps = [];
    for (const action of actions) {
      if (steps.at(-1)?.observation.stop_reason) break;
      steps.push(await send(action, task, steps));
    }
    this.#steps = steps;
    Object.assign(this, { task, choice: { task_id: task.task_id, mode: this.mode } });
    onServer = this;
  }

  tables = () => get("web/tables", { episode_id });

  transcript = () => get("web/transcript", { episode_id });

  baselineReply = async () => (await get("web/baseline", { episode_id })).reply;
}

const scoreOf = (step) => step?.observation.reward_breakdown?.total_reward ?? -1;

const withoutVerdict = (step) => ({
  ...step,
  review: null,
  observation: { ...step.observation, correct: null, miss: null, reward_breakdown: null },
});

async function send(action, task, earlier) {
  const [number, turn] = [earlier.length + 1, earlier.at(-1)?.observation.turn ?? 0];
  const { observation } = await post("step", { action, episode_id }).catch((error) => {
    throw Object.assign(error, { mayPass: error.mayPass || OUT_OF_STEP.includes(error.status) });
  });
  const replies = observation.messages.filter(({ role }) => role === "assistant");
  // A browser or a proxy may send a request twice by itself.
  if (replies.length !== number || observation.task_id !== task.task_id) {
    throw Object.assign(new Error("The server holds other steps. Try again."), { mayPass: true });
  }
  const { reward_breakdown, overlap, correct, miss, kind, faulty_query } = observation;
  const graded = { reward_breakdown, overlap, correct, miss, kind, faulty_query };
  const review = reward_breakdown && (await post("web/review", graded));
  const response = observation.feedback ?? observation.messages.at(-1).content;
  return { number, turn, action, reply: replies.at(-1).content, response, observation, review };
}
