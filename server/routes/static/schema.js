// The tables, each with its columns and its two looks.

import { SQL, coloured } from "./colour.js";
import { byId, counted, element, fill } from "./dom.js";

const UNFOLDED_TABLES = 4;

/** Tab stops only at Describe and Sample. The arrow keys reach the tables and their columns too. */
export function setUpSchema() {
  byId("tables").onkeydown = (event) => {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const stops = [...byId("tables").querySelectorAll("summary, [open] li button, .looks button")];
    stops[stops.indexOf(event.target) + move]?.focus();
  };
}

/** `onLook(actionType, table)` plays a step, and `onName(name)` takes a column's name. */
export function showSchema(tables, { onLook, onName }) {
  const open = tables.length <= UNFOLDED_TABLES && matchMedia("(min-width: 760px)").matches;
  fill(byId("tables"), tables.map((table) => tableNode(table, open, onLook, onName)));
}

function tableNode({ name, row_count, columns, checks }, open, onLook, onName) {
  const size = element("small", {}, row_count === null ? "" : counted(row_count, "row"));
  const looks = ["Describe", "Sample"].map((verb) => {
    const click = () => onLook(verb.toLowerCase(), name);
    return element("button", { class: "small", "aria-label": `${verb} ${name}`, click }, verb);
  });
  return element(
    "div",
    { class: "table" },
    element(
      "details",
      { open },
      element("summary", { tabindex: -1 }, size, ...breakable(name)),
      element("ul", {}, ...columns.map((column) => columnNode(column, onName))),
      ...checks.map((check) => fill(element("pre", { class: "check" }), coloured(check, SQL))),
    ),
    element("div", { class: "looks" }, ...looks),
  );
}

/** Let a long name wrap after an underscore, rather than within a word. */
const breakable = (name) => name.split(/(?<=_)/).flatMap((part) => [part, element("wbr")]);

function columnNode({ name, sql_name, type, primary, references }, onName) {
  const button = element(
    "button",
    { title: `Insert ${name} into the query`, tabindex: -1, click: () => onName(sql_name) },
    element("span", {}, name),
    primary ? element("b", { title: "Primary key" }, "PK") : null,
    references ? element("b", { class: "foreign", title: `References ${references}` }, "FK") : null,
    element("small", {}, type),
  );
  return element("li", {}, button);
}
