"use strict";
// How a task and its episodes are drawn. browse.js follows this file in one script.

const { rule, runs, titles, tasks, texts } = JSON.parse(document.getElementById("data").textContent);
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
const isTable = (text) => /\n\(\d+ (of \d+ )?rows?\)$/.test(text);
const samplesOf = (task, run) => task.episodes.filter((episode) => episode.run === run);

function labelsOf(task) {
  return [element("code", "", task.id), ...[task.difficulty, task.kind].map((text) => text && element("span", "", text))];
}

function headlineOf(episode) {
  if (episode.failure) return `Failed: ${episode.failure.kind}`;
  return episode.reason ? titles[episode.reason] : "Correct";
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
// A dialogue's row is about one turn, `at`: its question, its verdict and its SQL.
function rowContent(task, shown, at) {
  const isDialogue = task.kind === "dialogue";
  const lines = shown.map((episode, run) => {
    const samples = samplesOf(task, run);
    const side = isPaired && element("b", "", SIDES[run]);
    if (isPaired && samples.length !== 1) return element("span", "gist", side, badgeOf(samples));
    const judged = (isDialogue && !episode.failure && episode.turns[at]) || episode;
    return element(
      "span",
      "gist",
      side,
      element("span", `why ${outcomeOf(judged)}`, headlineOf(judged)),
      !episode.failure && judged.answer && element("code", "", judged.answer.slice(0, 200)),
    );
  });
  return [
    element("span", "meta", ...labelsOf(task), isPaired ? changeOf(task) : badgeOf(task.episodes)),
    element("span", "question", isDialogue ? turnTitle(shown, at) : task.question),
    ...lines,
  ];
}

const questionOf = (shown, at) => shown.map((episode) => texts[episode?.turns[at]?.question]).find(Boolean);
const turnTitle = (shown, at) => `Turn ${at + 1}: ${questionOf(shown, at) ?? "not asked, as the episode had ended"}`;

function taskContent(task, shown, choose) {
  const isDialogue = task.kind === "dialogue";
  const faulty = shown.find((episode) => episode?.faulty)?.faulty;
  return [
    element("div", "meta", ...labelsOf(task), isPaired && changeOf(task)),
    element("h3", "", task.question),
    ...(faulty ? [titled("Faulty SQL", texts[faulty[0]], "faulty"), titled("It gives", texts[faulty[1]], "rows")] : []),
    sides(shown, (episode, run) => [
      runs[run].samples > 1 && episode && samplePicker(samplesOf(task, run), episode, choose),
      ...(episode ? verdictOf(episode, isDialogue) : [element("p", "quiet", "This run did not play the task.")]),
    ]),
    ...(isDialogue ? turnsOf(task, shown) : [...goldsOf(task, shown, 0), sides(shown, (episode) => findingsOf(episode?.turns[0]))]),
    sides(shown, (episode) => (episode ? transcriptOf(episode, isDialogue) : [])),
  ];
}

// A column for each run. Each has its label, since on a phone one stands under the other.
function sides(shown, draw) {
  const columns = shown.map((episode, run) => {
    const parts = draw(episode, run).filter(Boolean);
    const label = isPaired && parts.length && element("p", "label", element("b", "", SIDES[run]), `: ${runs[run].name}`);
    return element("div", "", label, ...parts);
  });
  return element("div", "sides", ...columns);
}

function goldsOf(task, shown, at) {
  const golds = task.golds?.[at] ?? [];
  const meant = new Set(shown.map((episode) => episode?.turns[at]?.meant).filter(Boolean));
  return [
    ...golds.map((gold, n) => titled(n ? `Gold ${n + 1}` : "Gold", gold, "gold")),
    ...[...meant].map((gold) => titled("What the gold meant", gold, "gold")),
  ];
}

function turnsOf(task, shown) {
  return Array.from({ length: Math.max(...shown.map((episode) => episode?.turns.length ?? 0)) }, (_, at) => {
    const each = (draw) => sides(shown, (episode) => (episode?.turns[at] ? draw(episode.turns[at]) : []));
    return element(
      "div",
      "turn",
      element("h4", "", turnTitle(shown, at)),
      each((turn) => [
        ![questionOf(shown, at), ""].includes(texts[turn.question]) && element("p", "notice", `This run asked: ${texts[turn.question]}`),
        turn.verdicts && verdictBox(turn, headlineOf(turn)),
        turn.answer && titled("Answer", turn.answer, "answer"),
      ]),
      ...goldsOf(task, shown, at),
      each(findingsOf),
    );
  });
}

function turnLinks({ turns }) {
  const links = turns.map((turn, at) => {
    const jump = () => document.querySelectorAll(".turn")[at].scrollIntoView();
    return button(`badge ${outcomeOf(turn)}`, jump, `${turn.reason ? "✗" : "✓"} Turn ${at + 1}`);
  });
  return element("div", "meta samples", "Go to", ...links);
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
    !failure && `score ${episode.score.toFixed(3)} under ${runs[episode.run].rule} · ${episode.ending}`,
    usage && `${counted(usage.completion_tokens, "token")} written, ${usage.prompt_tokens.toLocaleString("en")} read`,
  ];
  const tally = `${turns.filter((turn) => !turn.reason).length} of ${counted(turns.length, "turn")} correct`;
  const whole = isDialogue ? { failure, verdicts } : { ...turns[0], failure };
  return [
    episode.question && element("p", "notice", `This run asked: ${episode.question}`),
    verdictBox(whole, isDialogue && !failure ? tally : headlineOf(episode), outcomeOf(episode), facts),
    isDialogue && !failure && turnLinks(episode),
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
    judged.verdicts && element("span", "quiet", ` under ${rule}`),
    judged.reason && element("p", "", texts[judged.why]),
    problem && element("p", "", element("code", "", problem.message)),
    element("div", "meta", ...badges, judged.reason && element("code", "", judged.reason), element("span", "", facts.filter(Boolean).join(" · "))),
  );
}

function findingsOf(turn) {
  if (!turn?.sections) return [];
  const tables = turn.sections.map(([title, text]) => titled(title, texts[text], isTable(texts[text]) ? "rows" : ""));
  const results = tables.splice(-2); // The gold's and the answer's go side by side.
  return [
    element("h4", "", turn.finding),
    tables.length && element("div", "findings", ...tables),
    ...turn.differences.map(differenceOf),
    element("div", "findings", ...results),
    "advice" in turn && element("p", "meta", texts[turn.advice]),
  ];
}

const MARKS = { missing: "− missing", extra: "+ extra", moved: "↕ moved" };

function differenceOf({ summary, columns, rows, left_out: leftOut }) {
  const lines = rows.map(({ mark, cells, differing, remark }) =>
    element(
      "tr",
      mark,
      element("th", "", MARKS[mark], remark && element("small", "", remark)),
      ...cells.map((cell, n) => element("td", "", differing.includes(n) ? element("mark", "", cell) : cell)),
    ),
  );
  const names = ["", ...columns].map((name) => element("th", "", name));
  const table = element("table", "", element("thead", "", element("tr", "", ...names)), element("tbody", "", ...lines));
  return element(
    "div",
    "difference",
    element("p", "", summary),
    rows.length && element("div", "marked", table),
    leftOut && element("small", "", `And ${leftOut.toLocaleString("en")} more.`),
  );
}

// In a wide table, the cell that differs may lie far to the right.
function showMarkedCells() {
  for (const box of document.querySelectorAll(".marked")) {
    const cell = box.querySelector("mark")?.parentElement;
    const room = box.clientWidth - box.querySelector("th").offsetWidth; // The marks stay in view.
    if (cell) box.scrollLeft = cell.offsetLeft + Math.min(cell.offsetWidth, room) - box.clientWidth;
  }
}

function transcriptOf(episode, isDialogue) {
  const played = runs[episode.run].rule;
  const messages = episode.prompt.map(([role, text]) => titled(role, texts[text]));
  return [
    element("h4", "", "Transcript", played !== rule && `, as played and scored under the ${played} rule`),
    messages.length && element("details", "", element("summary", "", "Prompt"), ...messages),
    ...episode.steps.map((step, index) => stepOf(step, index, isDialogue)),
  ];
}

function stepOf([reply, response, reward, mistake, turn], index, isDialogue) {
  // The last line of a graded response is its verdict, which must be read whole.
  const [, table, verdict] = texts[response].match(/^([^]*\n\(\d+ (?:of \d+ )?rows?\))\n([^]*)$/) ?? [];
  return element(
    "div",
    "step",
    element("small", "", `Step ${index + 1}`, isDialogue && ` · turn ${turn + 1}`, reward > 0 && ` · reward ${reward.toFixed(3)}`),
    element("pre", "reply", texts[reply]),
    texts[response] && element("pre", mistake ? "wrong" : isTable(table ?? texts[response]) ? "rows" : "", table ?? texts[response]),
    verdict && element("pre", "", verdict),
  );
}
