"use strict";
// How a task and its episodes are drawn. browse.js follows this file in one script.

const { runs, titles, tasks, texts } = JSON.parse(document.getElementById("data").textContent);
const SIDES = ["A", "B"];
const isPaired = runs.length > 1;

// Strings become text nodes here, and nothing in the script parses HTML.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

function button(className, onClick, ...children) {
  const node = element("button", className, ...children);
  node.type = "button";
  node.addEventListener("click", onClick);
  return node;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const outcomeOf = (episode) => (episode.failure ? "failed" : episode.reason ? "wrong" : "correct");
const samplesOf = (task, run) => task.episodes.filter((episode) => episode.run === run);

function labelsOf(task) {
  return [element("code", "", task.id), ...[task.difficulty, task.kind].map((text) => text && element("span", "", text))];
}

function headlineOf(episode) {
  if (episode.failure) return `Failed: ${episode.failure.kind}`;
  return episode.reason ? titles[episode.reason] : "Correct";
}

function placeOf(task, episode) {
  const wrong = episode.turns.findIndex((turn) => turn.reason);
  return task.kind === "dialogue" && wrong >= 0 && `Turn ${wrong + 1}: `;
}

function badgeOf(samples) {
  if (!samples.length) return element("span", "badge", "not played");
  const graded = samples.filter((episode) => !episode.failure);
  const right = graded.filter((episode) => !episode.reason).length;
  const failed = samples.length - graded.length;
  const tone = !graded.length ? "failed" : right === graded.length ? "correct" : right ? "mixed" : "wrong";
  if (samples.length === 1) return element("span", `badge ${tone}`, tone);
  const counts = [graded.length && `${right} of ${graded.length} correct`, failed && `${failed} failed`];
  return element("span", `badge ${tone}`, counts.filter(Boolean).join(", "));
}

function changeOf(task) {
  const tone = { gained: "correct", lost: "wrong" }[task.change] ?? "";
  return element("span", `badge ${tone}`, task.change);
}

// `shown` has an episode of each run, or nothing for a run that lacks the task.
function rowContent(task, shown) {
  const lines = shown.map((episode, run) => {
    const samples = samplesOf(task, run);
    const side = isPaired && element("b", "", SIDES[run]);
    if (isPaired && samples.length !== 1) return element("span", "gist", side, badgeOf(samples));
    return element(
      "span",
      "gist",
      side,
      element("span", `why ${outcomeOf(episode)}`, placeOf(task, episode), headlineOf(episode)),
      episode.answer && element("code", "", episode.answer.slice(0, 200)),
    );
  });
  return [
    element("span", "meta", ...labelsOf(task), isPaired ? changeOf(task) : badgeOf(task.episodes)),
    element("span", "question", task.question),
    ...lines,
  ];
}

function taskContent(task, shown, choose) {
  const columns = (draw) => element("div", "sides", ...shown.map((episode, run) => element("div", "", ...draw(episode, run))));
  const played = (draw) => columns((episode) => (episode ? draw(episode) : []));
  const isDialogue = task.kind === "dialogue";
  const faulty = shown.find((episode) => episode?.faulty)?.faulty;
  return [
    element("div", "meta", ...labelsOf(task), isPaired && changeOf(task)),
    element("h3", "", task.question),
    ...(faulty ? [titled("Faulty SQL", texts[faulty[0]], "faulty"), titled("It gives", texts[faulty[1]], "rows")] : []),
    columns((episode, run) => [
      isPaired && element("h4", "", `${SIDES[run]}: ${runs[run].name}`),
      runs[run].samples > 1 && episode && samplePicker(samplesOf(task, run), episode, choose),
      ...(episode ? verdictOf(episode, isDialogue) : [element("p", "quiet", "This run did not play the task.")]),
    ]),
    ...(isDialogue ? turnsOf(task, shown, played) : goldsOf(task, 0)),
    played((episode) => [...(isDialogue ? [] : findingsOf(episode, episode.turns[0])), ...transcriptOf(episode, isDialogue)]),
  ];
}

function goldsOf(task, turn) {
  return (task.golds?.[turn] ?? []).map((gold, n) => titled(n ? "Another gold" : "Gold", gold, "gold"));
}

// `played` draws a column for each run.
function turnsOf(task, shown, played) {
  const episodes = shown.filter(Boolean);
  return Array.from({ length: Math.max(...episodes.map(({ turns }) => turns.length)) }, (_, n) => {
    const question = episodes.map(({ turns }) => texts[turns[n]?.question]).find(Boolean);
    const each = (draw) => played((episode) => (episode.turns[n] ? draw(episode, episode.turns[n]) : []));
    return element(
      "div",
      "turn",
      element("h4", "", `Turn ${n + 1}: ${question ?? "not asked, as the episode had ended"}`),
      each((_, turn) => [
        ![question, ""].includes(texts[turn.question]) && element("p", "notice", `This run asked: ${texts[turn.question]}`),
        turn.verdicts && verdictBox(turn, headlineOf(turn)),
        turn.answer && titled("Answer", turn.answer, "answer"),
      ]),
      ...goldsOf(task, n),
      each(findingsOf),
    );
  });
}

function titled(title, text, className = "") {
  return element("div", "step", element("small", "", title), element("pre", className, text));
}

function samplePicker(samples, chosen, choose) {
  const chips = samples.map((episode) => {
    const outcome = outcomeOf(episode);
    const mark = { correct: "✓", wrong: "✗", failed: "!" }[outcome];
    const chip = button(`badge ${outcome}`, () => choose(episode), `${mark} ${episode.sample}`);
    chip.setAttribute("aria-label", `Sample ${episode.sample}, ${outcome}`);
    chip.setAttribute("aria-pressed", episode === chosen);
    chip.dataset.run = episode.run;
    return chip;
  });
  return element("div", "meta samples", "Sample", ...chips, badgeOf(samples));
}

function verdictOf(episode, isDialogue) {
  const { failure, verdicts, usage, answer, turns } = episode;
  const facts = [
    !failure && `score ${episode.score.toFixed(3)} · ${episode.ending}`,
    usage && `${counted(usage.completion_tokens, "token")} written, ${usage.prompt_tokens.toLocaleString("en")} read`,
  ];
  const tally = `${turns.filter((turn) => !turn.reason).length} of ${counted(turns.length, "turn")} correct`;
  const whole = isDialogue ? { failure, verdicts } : { ...turns[0], failure };
  return [
    episode.question && element("p", "notice", `This run asked: ${episode.question}`),
    verdictBox(whole, isDialogue && !failure ? tally : headlineOf(episode), outcomeOf(episode), facts),
    ...episode.cautions.map((text) => element("p", "notice", text)),
    !isDialogue && answer && titled("Answer", answer, "answer"),
  ];
}

function verdictBox(judged, headline, outcome = outcomeOf(judged), facts = []) {
  const badges = Object.entries(judged.verdicts ?? {}).map(([name, right]) =>
    element("span", `badge ${right ? "correct" : "wrong"}`, `${right ? "✓" : "✗"} ${name}`),
  );
  const problem = judged.failure ?? judged.answer_error;
  return element(
    "div",
    `verdict ${outcome}`,
    element("strong", "", headline),
    judged.reason && element("code", "", judged.reason),
    judged.reason && element("p", "", texts[judged.why]),
    problem && element("p", "", element("code", "", problem.message)),
    element("div", "meta", ...badges, facts.filter(Boolean).join(" · ")),
  );
}

function findingsOf(episode, turn) {
  if (!turn.sections) return [];
  const tables = turn.sections.map(([title, text]) => titled(title, texts[text], "rows"));
  const results = tables.splice(-2); // The gold's and the answer's go side by side.
  return [
    element("h4", "", headingFor(episode, turn.finding)),
    ...[tables, results].map((some) => element("div", "findings", ...some)),
    ...("advice" in turn ? [element("p", "meta", texts[turn.advice])] : []),
  ];
}

function transcriptOf(episode, isDialogue) {
  const messages = episode.prompt.map(([role, text]) => titled(role, texts[text]));
  return [
    element("h4", "", headingFor(episode, "Transcript")),
    messages.length && element("details", "", element("summary", "", "Prompt"), ...messages),
    ...episode.steps.map((step, index) => stepOf(step, index, isDialogue)),
  ];
}

function headingFor(episode, text) {
  return isPaired ? `${SIDES[episode.run]}: ${text}` : text;
}

function stepOf([reply, response, reward, mistake, turn], index, isDialogue) {
  // The last line of a graded response is its verdict, which must be read whole.
  const [, table, verdict] = texts[response].match(/^([^]*\n\(\d+ (?:of \d+ )?rows?\))\n([^]*)$/) ?? [];
  const isTable = /\n\(\d+ (of \d+ )?rows?\)$/.test(table ?? texts[response]);
  return element(
    "div",
    "step",
    element("small", "", `Step ${index + 1}`, isDialogue && ` · turn ${turn + 1}`, reward > 0 && ` · reward ${reward.toFixed(3)}`),
    element("pre", "reply", texts[reply]),
    texts[response] && element("pre", mistake ? "wrong" : isTable ? "rows" : "", table ?? texts[response]),
    verdict && element("pre", "", verdict),
  );
}
