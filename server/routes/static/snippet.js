// The episode so far, as a Python program.

import { usesKey } from "./api.js";
import { PYTHON, coloured } from "./colour.js";
import { byId, fill, notify } from "./dom.js";

const view = byId("python");
const literal = JSON.stringify; // a JSON string is a Python string too

export function setUpSnippet() {
  byId("copy").onclick = async () => {
    getSelection().selectAllChildren(view);
    try {
      await navigator.clipboard.writeText(view.textContent);
      notify("Copied.");
    } catch {
      notify("The browser keeps its clipboard from this page. The code is selected: copy it.");
    }
  };
}

export function showSnippet({ task, mode, steps }) {
  const url = new URL(".", location.href).href.slice(0, -1);
  const lines = [
    ...(usesKey() ? ["import os", ""] : []),
    "from sql_env import SQLAction, SQLEnvClient",
    "",
    `url = ${literal(url)}`,
    ...(usesKey() ? ['key = os.environ["SQL_ENV_API_KEY"]'] : []),
    `with SQLEnvClient(url${usesKey() ? ", api_key=key" : ""}).sync() as env:`,
    ...call("env.reset(", { task_id: task.task_id, mode }, ")"),
    ...steps.flatMap(({ action }) => stepLines(action)),
    "",
    "obs = result.observation",
    "print(obs.final_score, len(obs.tokens))",
  ];
  fill(view, coloured(lines.join("\n"), PYTHON));
}

const stepLines = (action) =>
  typeof action === "string"
    ? [`    result = env.step(${literal(action)})`]
    : call("env.step(SQLAction(", action, "))");

const call = (opening, fields, closing) => [
  `    result = ${opening}`,
  ...Object.entries(fields).map(([name, value]) => `        ${name}=${literal(value)},`),
  `    ${closing}`,
];
