// Syntax colours. Each named group is a class in base.css.

import { element } from "./dom.js";

const SQL_WORDS = `all and as asc between by case cast conflict cross delete desc distinct do else end
  except exists from full group having in inner insert intersect into is join left like limit not null
  offset on or order outer over partition recursive right select set then union update using values
  when where with`;

const grammar = (comment, string, words, flags) =>
  new RegExp(
    `(?<comment>${comment.source})|(?<string>${string.source})|\\b(?<number>\\d+(?:\\.\\d+)?)\\b` +
      `|\\b(?<keyword>${words.split(/\s+/).join("|")})\\b`,
    flags,
  );

export const SQL = grammar(/--.*|\/\*[^]*?(?:\*\/|$)/, /'[^']*'?|"[^"]*"?/, SQL_WORDS, "gi");
export const PYTHON = grammar(/#.*/, /"(?:\\.|[^"\\])*"/, "as for from import in with", "g");

export function* coloured(text, language) {
  let end = 0;
  for (const match of text.matchAll(language)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    yield text.slice(end, match.index);
    yield element("span", { class: kind }, match[0]);
    end = match.index + match[0].length;
  }
  yield text.slice(end);
}
