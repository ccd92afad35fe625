"""Styles: all that the environment says, and how strictly it reads. See docs/episodes.md.

Models are trained on the built-in ones, so a changed text is a changed environment.
"""

import hashlib
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from sql_env.errors import DataError
from sql_env.server.files import read_lines
from sql_env.server.tasks.task import RULES_SUFFIX
from sql_env.vocabulary import BUILT_IN_STYLES, BuiltInStyle, Mode

# Any other brace is text, so that a prompt can show JSON or \boxed{...} as it is.
_FIELD = re.compile(r"\{(\{\w+\})\}|\{(\w+)\}")
_MAY_BE_ABSENT = frozenset({"evidence", "hint", "verdict", "miss", "correction", "reminder"})


_MAX_FILE_BYTES = 1_000_000

_TASK_FIELDS = (
    *("engine", "db_id", "schema", "question", "evidence", "hint"),
    *("steps", "max_steps", "purpose", "actions", "rules"),
)
_SCORE_FIELDS = ("score", "columns", "rows", "values", "miss", "steps_left")
FIELDS = {
    "system": _TASK_FIELDS,
    "question": _TASK_FIELDS,
    "next_question": ("question", "evidence", "hint", "steps", "max_steps"),
    "observation": ("result", "verdict", "correction", "reminder", "steps_left"),
    "correct": _SCORE_FIELDS,
    "incorrect": _SCORE_FIELDS,
    "reminder": ("steps_left",),
    "correction": ("steps_left",),
    "no_action": ("engine",),
    "not_sql": ("engine",),
    "exam_not_sql": ("engine",),
    "only_answer": (),
    "submit_last": (),
    "nothing_to_submit": (),
    "one_action": ("action",),
}
"""Each template of a style, with the fields that it may use."""
_ADVICE = ("exam_not_sql", "only_answer", "submit_last", "nothing_to_submit", "one_action")

_ASKED = "{question}\nEvidence: {evidence}\nHint: {hint}"
_QUESTION = "Tables:\n{schema}\n\nQuestion: " + _ASKED
_RESPONSE = "{result}\n{verdict}\n{correction}\n{reminder}"
_NONE_RAN = "No query has run, so there is none to submit."
_COMMANDS = {
    "system": "{purpose} Reply with one action:\n{actions}\n{rules}",
    "question": _QUESTION + "\nYou have {steps}.",
    "next_question": "Next question: " + _ASKED + "\nYou have {steps}.",
    "observation": _RESPONSE,
    "correct": "Correct. Score: 1.00",
    "incorrect": "Not correct. Score: {score} (columns {columns}, rows {rows}, values {values})",
    "reminder": "One step is left.",
    "correction": "",
    "no_action": "No action found. Reply with DESCRIBE, SAMPLE, QUERY or ANSWER.",
    "not_sql": "That is not SQL, and the translator is off. Write the query in SQL.",
    "exam_not_sql": "That is not SQL.",
    "only_answer": "Only ANSWER is scored. Reply with ANSWER and then your SQL query.",
    "submit_last": "Only ANSWER is scored. To submit your last query, reply with one word: ANSWER",
    "nothing_to_submit": f"{_NONE_RAN} Put the SQL after ANSWER.",
    "one_action": "Your reply held several actions, and only one ran: {action}",
}
_TAGS = "Put one query in <sql></sql>, or your final query in <solution></solution>."
_TOOLS = "Call one tool in each reply."
_BLOCK = "End your reply with the query, in a ```sql block."
_TEXTS: dict[BuiltInStyle, dict[str, str]] = {
    "commands": _COMMANDS,
    "tags": {
        **_COMMANDS,
        "system": "{purpose} Think if you need to, and end each reply with one action:\n{actions}\n"
        "Results come in <observation></observation>.\n{rules}",
        "observation": f"<observation>\n{_RESPONSE}\n</observation>",
        "reminder": "One step is left. Give your <solution>.",
        "correction": _TAGS,
        "no_action": f"No action found. {_TAGS}",
        "not_sql": f"That is not SQL. {_TAGS}",
        "only_answer": "Only <solution> is scored. Put your final query in <solution></solution>.",
        "submit_last": "Only <solution> is scored. To submit your last query, reply with "
        "<solution></solution>",
        "nothing_to_submit": f"{_NONE_RAN} {_TAGS}",
    },
    "tools": {
        **_COMMANDS,
        "system": f"{{purpose}} {_TOOLS}\n{{rules}}",
        "reminder": "One step is left. Call `answer`.",
        "correction": _TOOLS,
        "no_action": f"No tool call found. {_TOOLS}",
        "not_sql": "That is not SQL. Call `query` or `answer` with SQL.",
        "only_answer": "Only `answer` is scored. Call it with your SQL query.",
        "submit_last": "Only `answer` is scored. To submit your last query, call it with no `sql`.",
        "nothing_to_submit": f"{_NONE_RAN} Call `answer` with SQL.",
    },
    "single_turn": {
        **_COMMANDS,
        "system": f"{{purpose}} You have one reply. Think if you need to. {_BLOCK}\n{{rules}}",
        "question": _QUESTION,
        "no_action": f"No query found. {_BLOCK}",
        "only_answer": "",
        "nothing_to_submit": f"No query found. {_BLOCK}",
    },
}


@dataclass(frozen=True, slots=True)
class TextTemplate:
    """A template. A line whose fields are all absent, as a task's hint may be, is left out."""

    lines: tuple[tuple[str, tuple[str, ...]], ...]
    """Each line as a format string, with the fields of which it needs one."""
    fields: frozenset[str]

    def fill(self, values: Mapping[str, object]) -> str:
        return "\n".join(
            [
                line.format_map(values)
                for line, needed in self.lines
                if not needed or any(values[name] for name in needed)
            ]
        )


@dataclass(frozen=True, slots=True)
class Style:
    """A template for each thing that the environment says. `FIELDS` lists them."""

    base: BuiltInStyle
    """The built-in style whose form of reply it expects."""
    strict: bool
    """A reply that breaks the form runs nothing."""
    templates: Mapping[str, TextTemplate]
    digest: str
    """A hash that changes whenever the style does, but for the advice that it inherits."""

    def say(self, template: str, **values: object) -> str:
        """Fill in the template with this name."""
        return self.templates[template].fill(values)

    def advice(self, mode: Mode | None, last_query: str) -> str:
        """Say how to get a score, which only an exam needs to."""
        return self.say("submit_last" if last_query else "only_answer") if mode == "exam" else ""


def for_tool_users(response: str) -> str:
    """Reword the default style's advice for a client that can only call tools."""
    for name in ("only_answer", "submit_last", "nothing_to_submit"):
        response = response.replace(_COMMANDS[name], _TEXTS["tools"][name])
    return response


def load_styles(paths: Sequence[Path]) -> dict[str, Style]:
    """Load the built-in styles and those of these files and folders, by name."""
    styles = dict(_BUILT_IN)
    sources: dict[str, Path] = {}
    for path in (file for given in paths for file in _files(given.expanduser())):
        if path.stem in BUILT_IN_STYLES:
            raise DataError(f"{path} has the name of a built-in style. Rename it")
        if not sources.setdefault(path.stem, path).samefile(path):
            raise DataError(f"{sources[path.stem]} and {path} give two styles one name")
        status = path.stat()
        if status.st_size > _MAX_FILE_BYTES:
            raise DataError(f"{path} is too large for a style: over {_MAX_FILE_BYTES:,} bytes")
        styles[path.stem] = _read(path.absolute(), (status.st_mtime_ns, status.st_size))
    return styles


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise DataError(f"There is no style file or folder at {path}")
    # Editors and macOS leave hidden copies beside a file.
    found = (file for file in path.glob("[!.]*.toml") if not file.name.endswith(RULES_SUFFIX))
    if files := sorted(filter(Path.is_file, found)):
        return files
    raise DataError(f"{path} holds no style: no file in it ends in .toml")


@lru_cache(maxsize=64)
def _read(path: Path, version: object) -> Style:
    """Read a style's file. `version` is only a part of the cache's key."""
    text = "".join(read_lines(path))
    try:
        return _style(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise DataError(f"{path} is not TOML: {error}") from None
    except ValueError as error:
        raise DataError(f"{path}: {error}") from None


def _style(given: dict[str, Any]) -> Style:
    """Make a style from a file's contents, or raise ValueError."""
    if not given:
        raise ValueError("it is empty")
    base, strict = given.pop("base", "commands"), given.pop("strict", False)
    if base not in BUILT_IN_STYLES:
        raise ValueError(f"base must be one of {', '.join(BUILT_IN_STYLES)}, not {base!r}")
    if not isinstance(strict, bool):
        raise ValueError(f"strict must be true or false, not {strict!r}")
    in_an_exam = {"exam_not_sql": given["not_sql"]} if "not_sql" in given else {}
    texts = _TEXTS[base] | in_an_exam | given
    templates = {name: _template(name, text) for name, text in texts.items()}
    if "question" not in templates["system"].fields | templates["question"].fields:
        raise ValueError("neither system nor question shows {question}")
    if "question" not in templates["next_question"].fields:
        raise ValueError("next_question does not show {question}")
    if "result" not in templates["observation"].fields:
        raise ValueError("observation does not show {result}")
    lines = [t.lines for name, t in templates.items() if name in given or name not in _ADVICE]
    digest = hashlib.sha256(repr((base, strict, lines)).encode()).hexdigest()[:16]
    return Style(base, strict, templates, digest)


def _template(name: str, text: object) -> TextTemplate:
    if name not in FIELDS:
        raise ValueError(f"{name!r} is no part of a style. Use base, strict, {', '.join(FIELDS)}")
    if not isinstance(text, str):
        raise ValueError(f"{name} must be text in quotes")
    if "\b" in text or "\f" in text:  # Between double quotes, TOML reads \boxed as a backspace.
        raise ValueError(f"{name} holds \\b or \\f. Put text with backslashes in single quotes")
    lines = []
    fields: set[str] = set()
    # The closing quotes of a long string usually stand on a line of their own.
    for line in text.removesuffix("\n").split("\n"):
        parts = _FIELD.split(line)
        names = tuple(filter(None, parts[2::3]))
        if unknown := [field for field in names if field not in FIELDS[name]]:
            choices = ", ".join(f"{{{field}}}" for field in FIELDS[name]) or "none"
            raise ValueError(
                f"{name} has no field {{{unknown[0]}}}. It takes {choices}. "
                f"For that very text, write {{{{{unknown[0]}}}}}"
            )
        pieces = [
            f"{{{part}}}" if n % 3 == 2 else part.replace("{", "{{").replace("}", "}}")
            for n, part in enumerate(parts)
            if part
        ]
        lines.append(("".join(pieces), names if _MAY_BE_ABSENT.issuperset(names) else ()))
        fields.update(names)
    return TextTemplate(tuple(lines), frozenset(fields))


_BUILT_IN: dict[str, Style] = {name: _style({"base": name}) for name in BUILT_IN_STYLES}
