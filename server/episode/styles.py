"""Styles: all that the environment says, and how strictly it reads. See docs/styles.md.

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
from sql_env.vocabulary import BUILT_IN_STYLES, BuiltInStyle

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
}
"""Each template of a style, with the fields that it may use."""

_ASKED = "{question}\nEvidence: {evidence}\nHint: {hint}"
_QUESTION = "Tables:\n{schema}\n\nQuestion: " + _ASKED
_RESPONSE = "{result}\n{verdict}\n{correction}\n{reminder}"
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
    },
    "tools": {
        **_COMMANDS,
        "system": f"{{purpose}} {_TOOLS}\n{{rules}}",
        "reminder": "One step is left. Call `answer`.",
        "correction": _TOOLS,
        "no_action": f"No tool call found. {_TOOLS}",
        "not_sql": "That is not SQL. Call `query` or `answer` with SQL.",
    },
    "single_turn": {
        **_COMMANDS,
        "system": f"{{purpose}} You have one reply. Think if you need to. {_BLOCK}\n{{rules}}",
        "question": _QUESTION,
        "no_action": f"No query found. {_BLOCK}",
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

    def say(self, template: str, **values: object) -> str:
        """Fill in the template with this name."""
        return self.templates[template].fill(values)

    @property
    def digest(self) -> str:
        """A hash that changes whenever the style does."""
        lines = [template.lines for template in self.templates.values()]
        return hashlib.sha256(repr((self.base, self.strict, lines)).encode()).hexdigest()[:16]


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
    templates = {name: _template(name, text) for name, text in (_TEXTS[base] | given).items()}
    if "question" not in templates["system"].fields | templates["question"].fields:
        raise ValueError("neither system nor question shows {question}")
    if "question" not in templates["next_question"].fields:
        raise ValueError("next_question does not show {question}")
    if "result" not in templates["observation"].fields:
        raise ValueError("observation does not show {result}")
    return Style(base, strict, templates)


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
            choices = ", ".join(f"{{{field}}}" for field in FIELDS[name])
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
