// The very tokens that a trainer would get, with those under the loss mask marked.

import { byId, counted, element, fill } from "./dom.js";

const CONTROL_TOKEN = /^(<.+>|\[\/?[A-Z_]+\])$/;
const [view, edges] = ["transcript", "boundaries"].map(byId);

let runs = [];

export function setUpTranscript(tokenizer) {
  byId("token-count").title = `Tokenizer: ${tokenizer}`;
  edges.onchange = paint;
}

export function showTranscript(latest) {
  runs = latest;
  const size = (some) => some.reduce((sum, { pieces }) => sum + pieces.length, 0);
  const trained = size(runs.filter(({ trainable }) => trainable));
  byId("trained").textContent = `${trained.toLocaleString("en")} trainable`;
  byId("token-count").textContent = `of ${counted(size(runs), "token")}`;
  paint();
  // Bring the newest reply to the top, with what came back below it.
  const reply = [...view.querySelectorAll("mark")].at(-1);
  view.scrollTop = reply ? reply.offsetTop - view.offsetTop - 24 : 0;
}

function paint() {
  view.classList.toggle("edges", edges.checked);
  const nodes = runs.map(({ trainable, pieces }) =>
    fill(element(trainable ? "mark" : "span"), edges.checked ? pieces.map(token) : merged(pieces)),
  );
  fill(view, nodes);
}

const token = (piece) => element("span", { class: CONTROL_TOKEN.test(piece) && "control" }, piece);

/** A node for each token is slow in a long episode, so plain text shares one. */
function* merged(pieces) {
  let text = "";
  for (const piece of pieces) {
    if (CONTROL_TOKEN.test(piece)) {
      yield* [text, token(piece)];
      text = "";
    } else {
      text += piece;
    }
  }
  yield text;
}
