// The filters and the list. The address holds all that is chosen, so it survives Back and a reload.

const byId = (id) => document.getElementById(id);
const PAGE = 100;
const CONTROLS = ["outcome", "difficulty", "search"];
const OUTCOMES = isPaired
  ? { gained: "Gained", lost: "Lost", unchanged: "Unchanged", "not compared": "Not compared" }
  : { correct: "Correct", wrong: "Wrong", disputed: "Rules disagree", mistake: "With a mistake", failed: "Failed" };
const isStacked = matchMedia("(max-width: 52rem)");

let chosen = {}; // The controls' values, `tag` and its `side`, `task`, and each run's sample.
let matches = []; // Each is { task, episodes }, with the episodes that pass the filters.
let words = []; // What the search looks for.
let ignored = []; // What the address names and this report lacks.
let lastGesture = "";

const sampleKey = (run) => (isPaired ? SIDES[run] : "sample");
const hasOutcome = (task, episode, outcome) => task.change === outcome || episode.tags.includes(`outcome:${outcome}`);
const tagNames = (tags) => tags.filter((tag) => !tag.startsWith("outcome:")).map((tag) => tag.slice(tag.indexOf(":") + 1));

// Case, accents, curly quotes and line breaks make no difference to a search.
function folded(text) {
  const plain = text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  return plain.replace(/[‘’]/g, "'").replace(/[“”]/g, '"').replace(/\s+/g, " ");
}

// Text in double quotes is one phrase. A word loses the punctuation that follows it.
function wordsIn(search) {
  return [...folded(search).matchAll(/"([^"]+)"|\S+/g)].map(([word, phrase]) => phrase ?? word.replace(/(?<=.)[,.;?!]+$/, ""));
}

function turnText(episode, at) {
  const turn = episode.turns[at];
  const steps = episode.steps.filter(([, , , , number]) => number === at);
  turn.searchText ??= folded(
    [
      texts[turn.question],
      turn.reason,
      titles[turn.reason],
      turn.answer,
      ...steps.flatMap(([reply, response, , mistake]) => [texts[reply], mistake ? texts[response] : ""]),
    ].join(" "),
  );
  return turn.searchText;
}

function searchText(task, episode) {
  episode.searchText ??= folded(
    [
      task.id,
      task.kind,
      episode.question ?? task.question,
      texts[episode.faulty?.[0]],
      headlineOf(episode),
      episode.failure?.message,
      ...tagNames(episode.tags),
      ...episode.turns.map((_, at) => turnText(episode, at)),
    ].join(" "),
  );
  return episode.searchText;
}

function passes(task, episode) {
  const { outcome, difficulty, tag, side } = chosen;
  return (
    (!outcome || hasOutcome(task, episode, outcome)) &&
    (!difficulty || task.difficulty === difficulty) &&
    (!tag || (episode.tags.includes(tag) && (!side || SIDES[episode.run] === side))) &&
    words.every((word) => searchText(task, episode).includes(word))
  );
}

// The turn for a dialogue's row: the one that the filters find, or on which the runs differ, or else the first wrong one.
function tellingTurn({ task, episodes }, shown) {
  if (task.kind !== "dialogue") return 0;
  const played = shown.filter(Boolean);
  const worth = played[0].turns.map((_, at) => {
    const passing = played.filter((episode) => episodes.includes(episode) && episode.turns[at]);
    const tags = passing.flatMap((episode) => episode.turns[at].tags);
    const tagged = [chosen.tag, `outcome:${chosen.outcome}`].filter((tag) => tags.includes(tag)).length;
    const found = words.filter((word) => passing.some((episode) => turnText(episode, at).includes(word))).length;
    const wrong = played.filter((episode) => episode.turns[at]?.reason).length;
    return 4 * (tagged * (words.length + 1) + found) + (wrong ? (wrong < played.length ? 2 : 1) : 0);
  });
  return worth.indexOf(Math.max(...worth));
}

// Of each run: the sample that was chosen, or else the most telling that passes the filters.
function shownOf({ task, episodes }, picks = {}) {
  return runs.map((_, run) => {
    const samples = samplesOf(task, run);
    const passing = samples.filter((episode) => episodes.includes(episode));
    const choices = passing.length ? passing : samples;
    const telling = isPaired && task.change === ["lost", "gained"][run] ? "correct" : "wrong";
    return (
      samples.find((episode) => `${episode.sample}` === picks[sampleKey(run)]) ??
      choices.find((episode) => outcomeOf(episode) === telling) ??
      choices.find((episode) => !episode.failure) ??
      choices[0]
    );
  });
}

const position = () => (chosen.task ? matches.findIndex(({ task }) => task.id === chosen.task) : 0);

function showRows(count) {
  const list = byId("list");
  for (const match of matches.slice(list.childElementCount, count)) {
    const shown = shownOf(match);
    const row = button("row", () => (openTask(match), reveal()), ...rowContent(match.task, shown, tellingTurn(match, shown)));
    row.tabIndex = -1;
    list.append(row);
  }
  byId("more").hidden = list.childElementCount >= matches.length;
}

function openTask({ task }, gesture) {
  chosen = { ...chosen, task: task.id, sample: "", A: "", B: "" };
  remember(gesture);
  showTask();
}

function reveal() {
  if (!isStacked.matches) return;
  byId("episode").focus({ preventScroll: true });
  byId("episode").scrollIntoView();
}

function pickSample(match, episode) {
  chosen = { ...chosen, task: match.task.id, [sampleKey(episode.run)]: `${episode.sample}` };
  remember();
  showTask();
  byId("episode").querySelector(`[data-run="${episode.run}"][aria-pressed=true]`).focus();
}

function showTask() {
  const at = position();
  showRows(PAGE * (Math.floor(at / PAGE) + 1));
  // Only one row takes a Tab. The arrow keys reach the others.
  const [was, row] = [byId("list").querySelector("[tabindex='0']"), byId("list").children[Math.max(at, 0)]];
  was?.removeAttribute("aria-current");
  was?.setAttribute("tabindex", -1);
  row?.setAttribute("tabindex", 0);
  if (at >= 0) row?.setAttribute("aria-current", "true");

  const named = tasks.find(({ id }) => id === chosen.task);
  const match = matches[at] ?? (named && { task: named, episodes: [] });
  const notices = [
    ...ignored.map((name) => `This report has no ${name}, so that part of the address is ignored.`),
    at < 0 && (named ? "The filters leave this task out of the list." : `This report has no task ${chosen.task}. Choose one from the list.`),
  ];
  const back = button("back", () => (byId("episodes").scrollIntoView(), row.focus()), "↑ The list");
  byId("episode").replaceChildren(
    ...(row ? [back] : []),
    ...notices.filter(Boolean).map((text) => element("p", "notice", text)),
    ...(match ? taskContent(match.task, shownOf(match, chosen), (episode) => pickSample(match, episode)) : []),
  );
  if (!match && !chosen.task) byId("episode").append(element("p", "quiet", "No episode matches."));
  byId("episode").scrollTop = 0;
  showMarkedCells();
}

function showAll() {
  for (const id of CONTROLS) if (byId(id).value !== (chosen[id] ?? "")) byId(id).value = chosen[id] ?? "";
  for (const line of document.querySelectorAll("[data-tag]")) line.setAttribute("aria-pressed", isChosen(line));
  const name = titles[chosen.tag?.replace(/^why:/, "")] ?? chosen.tag?.replace(":", ": ");
  byId("tag").hidden = !chosen.tag;
  byId("tag").textContent = `${chosen.side ? `${chosen.side}, ` : ""}${name} ✕`;
  byId("tag").setAttribute("aria-label", `Clear the filter ${name}`);

  words = wordsIn(chosen.search ?? "");
  matches = tasks
    .map((task) => ({ task, episodes: task.episodes.filter((episode) => passes(task, episode)) }))
    .filter(({ episodes }) => episodes.length);
  const total = (list) => list.reduce((sum, { episodes }) => sum + episodes.length, 0);
  const isGrouped = total(tasks) > tasks.length;
  const episodes = `${total(matches).toLocaleString("en")} of ${counted(total(tasks), "episode")}`;
  byId("matches").textContent = isGrouped ? `${episodes}, in ${counted(matches.length, "task")}` : episodes;
  byId("list").replaceChildren();
  showRows(PAGE);
  showTask();
  const row = byId("list").children[position()];
  byId("pane").scrollTop = position() > 0 ? row.offsetTop - byId("pane").clientHeight / 3 : 0;
}

function isChosen({ dataset }) {
  return dataset.tag === chosen.tag && dataset.side === (chosen.side ?? "");
}

function filter(changes, gesture) {
  chosen = { ...chosen, ...changes, task: "", sample: "", A: "", B: "" };
  remember(gesture);
  showAll();
}

// A figure stands for all its episodes, so choosing one clears the other filters.
function listOnly(changes) {
  chosen = {};
  filter(changes);
  goToList();
}

function goToList() {
  byId("episodes").scrollIntoView();
  (byId("list").children[position()] ?? byId("search")).focus({ preventScroll: true });
}

// Each choice is a step for Back. A run of one gesture, such as typing, makes a single step.
function remember(gesture) {
  const address = `#${new URLSearchParams(Object.entries(chosen).filter(([, value]) => value))}`;
  if (gesture && gesture === lastGesture) history.replaceState(null, "", address);
  else if (address !== (location.hash || "#")) {
    history.replaceState({ rows: byId("list").childElementCount, top: byId("pane").scrollTop }, "");
    history.pushState(null, "", address);
  }
  [lastGesture, ignored] = [gesture, []];
}

function recall() {
  const parts = [...new URLSearchParams(location.hash.slice(1))];
  // An id alone, as in the addresses of the server's web page, names a task.
  chosen = Object.fromEntries(parts.map(([key, value]) => (!value && key.includes("/") ? ["task", key] : [key, value])));
  [lastGesture, ignored] = ["", []];
  const check = (key, name, known) => {
    if (!chosen[key] || known.includes(chosen[key])) return;
    ignored.push(`${name} ${chosen[key]}`);
    chosen[key] = "";
  };
  for (const id of ["outcome", "difficulty"]) check(id, id, [...byId(id).options].map(({ value }) => value));
  const task = tasks.find(({ id }) => id === chosen.task);
  if (task) runs.forEach((_, run) => check(sampleKey(run), "sample", samplesOf(task, run).map(({ sample }) => `${sample}`)));
  showAll();
  if (!history.state) return;
  showRows(history.state.rows);
  byId("pane").scrollTop = history.state.top;
}

byId("outcome").add(new Option(isPaired ? "Any change" : "Any outcome", ""));
for (const [outcome, name] of Object.entries(OUTCOMES)) {
  const count = isPaired
    ? tasks.filter((task) => task.change === outcome).length
    : tasks.flatMap((task) => task.episodes.filter((episode) => hasOutcome(task, episode, outcome))).length;
  byId("outcome").add(new Option(`${name} (${count.toLocaleString("en")})`, outcome));
}
for (const id of CONTROLS) byId(id).addEventListener("input", () => filter({ [id]: byId(id).value }, id === "search" && "typing"));
for (const figure of document.querySelectorAll("[data-tag], [data-outcome]")) {
  figure.addEventListener("click", () => {
    if (figure.dataset.tag && isChosen(figure)) filter({ tag: "", side: "" });
    else listOnly({ ...figure.dataset });
  });
}
byId("tag").addEventListener("click", () => (filter({ tag: "", side: "" }), byId("outcome").focus()));
byId("skip").addEventListener("click", goToList);
byId("more").addEventListener("click", () => showRows(byId("list").childElementCount + PAGE));
byId("list").addEventListener("keydown", (event) => {
  const to = { ArrowDown: position() + 1, ArrowUp: position() - 1, Home: 0, End: matches.length - 1 }[event.key];
  if (!matches[to]) return;
  event.preventDefault();
  openTask(matches[to], "keys");
  byId("list").children[to].focus();
});
addEventListener("hashchange", recall);
recall();
if (location.hash.length > 1) byId((chosen.task || ignored.length) && isStacked.matches ? "episode" : "episodes").scrollIntoView();
