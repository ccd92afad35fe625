"""The one table of actions. The prompts, the reply parser and every set of tools derive from it.

Models are trained on these words, so a changed text is a changed environment. In any of them,
`{engine}` stands for the name of the database's engine.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sql_env.vocabulary import ActionType, TaskKind

Form = Literal["verb", "tag", "call", "fence", "bare", "prose"]
"""How a reply wrote its command."""


@dataclass(frozen=True, slots=True)
class ToolText:
    """What a model is told of a tool, and of its one argument."""

    summary: str
    argument: str


@dataclass(frozen=True, slots=True)
class Action:
    """Something that an agent can do. The method of `Performer` with the same name does it."""

    name: ActionType
    parameter: Literal["table", "text", "sql"]
    effect: str
    """Follows the verb and its argument in the system prompt."""
    tag: str
    """Encloses the argument in the `tags` style."""
    mcp: ToolText
    tool: ToolText
    """The words of its declaration in a chat template."""
    optional: bool = False
    """The argument may be left out."""
    ends_episode: bool = False
    on_demand: bool = False
    """A prompt offers it only under the option `search`, or if it leaves part of the schema out."""
    capitals_only: bool = False
    """The verb is so common in prose that only capitals and a few words make a command of it."""
    tool_words: tuple[str, ...] = ()
    """A call of an unknown tool means this action if the tool's name has one of these words."""
    plain_words: str = ""
    """A pattern for what a request in plain language asks to see, if it means this action."""


@dataclass(frozen=True, slots=True)
class Command:
    """What an agent asked for, whichever way it was written."""

    type: ActionType
    argument: str
    plain: bool = False
    """The argument is plain language rather than SQL or a name."""
    form: Form | None = field(default=None, compare=False)
    """`None` for a typed action."""
    is_alone: bool = field(default=True, compare=False)
    """If not, the reply went on to further explicit commands, which breaks a style's form."""
    has_rivals: bool = field(default=False, compare=False)
    """The reply held other commands of any form, which do not run."""

    @property
    def action(self) -> Action:
        return ACTIONS[self.type]


_OR_LAST = "Leave it out to submit your last query."
_ROWS = (
    Action(
        "describe",
        "table",
        "shows its columns.",
        tag="describe",
        mcp=ToolText(
            "Show a table's columns, types, keys and size. Costs a step.",
            "A table's name. Leave it out for every table",
        ),
        tool=ToolText(
            "Show a table's columns, types, keys and row count.",
            "The table's name. Leave it out for every table.",
        ),
        optional=True,
        tool_words=("describe", "schema", "tables"),
        plain_words="describ(?:e|ing)|schemas?|columns|column[ ]names|tables",
    ),
    Action(
        "sample",
        "table",
        "shows its first rows.",
        tag="sample",
        mcp=ToolText("Show a table's first rows. Costs a step.", "A table's name"),
        tool=ToolText("Show a table's first rows.", "The table's name."),
        tool_words=("sample", "preview"),
        plain_words="sampl(?:es?|ing)|examples?|rows",
    ),
    Action(
        "search",
        "text",
        "lists the columns, in every table, whose names or values are like that text.",
        tag="search",
        mcp=ToolText(
            "Find columns by their names or values, in every table of the database. Costs a step.",
            "A column's name or a value, or part of one",
        ),
        tool=ToolText(
            "Find columns by their names or values, in every table of the database.",
            "A column's name or a value, or part of one.",
        ),
        on_demand=True,
        capitals_only=True,
        tool_words=("search", "find"),
    ),
    Action(
        "query",
        "sql",
        "runs a SELECT and shows the result.",
        tag="sql",
        mcp=ToolText(
            "Run a read-only query and show its result. Costs a step.",
            "One SELECT, in {engine}'s dialect",
        ),
        tool=ToolText("Run a query and show its result.", "One {engine} SELECT statement."),
        tool_words=("sql", "query", "execute"),
    ),
    Action(
        "answer",
        "sql",
        "submits your final query and ends the episode.",
        tag="solution",
        mcp=ToolText(
            "Submit the query that answers the question. It is graded, and the episode ends. It "
            "may also be checked on other data with this schema, so do not copy results into it. "
            "With no `sql`, your last query that ran is submitted.",
            "One SELECT, in {engine}'s dialect",
        ),
        tool=ToolText(
            "Submit the final query. This ends the episode.",
            f"One {{engine}} SELECT statement that answers the question. {_OR_LAST}",
        ),
        optional=True,
        ends_episode=True,
        tool_words=("answer", "final", "finish", "solution", "submit"),
    ),
)
ACTIONS: dict[str, Action] = {action.name: action for action in _ROWS}
BASIC_ACTIONS = {name: action for name, action in ACTIONS.items() if not action.on_demand}
"""The actions that are offered on any database."""

# The verbs in capitals, as alternatives for a pattern.
SQL_VERBS = "|".join(action.name.upper() for action in _ROWS if action.parameter == "sql")
NAME_VERBS = "|".join(action.name.upper() for action in _ROWS if action.parameter != "sql")


_QUERY, _ANSWER = ACTIONS["query"], ACTIONS["answer"]
_STATEMENTS = "{engine} INSERT, UPDATE or DELETE statements"
REWORDED: dict[TaskKind, dict[str, Action]] = {
    "write": {
        "query": replace(
            _QUERY,
            effect="runs a SELECT, or shows what a write would change and undoes it.",
            tool=ToolText(
                "Run a query and show its result, or show what a write would change and undo it.",
                f"One SELECT, or {_STATEMENTS}.",
            ),
        ),
        "answer": replace(
            _ANSWER,
            effect="submits your final statements and ends the episode.",
            tool=ToolText(
                "Submit the final statements. This ends the episode.", f"{_STATEMENTS}. {_OR_LAST}"
            ),
        ),
    },
    "dialogue": {
        "answer": replace(
            _ANSWER,
            effect="submits your final query for this question.",
            tool=replace(_ANSWER.tool, summary="Submit the final query for this question."),
        ),
    },
}
"""The actions that a kind of task offers in other words than a question does."""


def offered_actions(search: bool, kind: TaskKind = "question") -> list[Action]:
    """List the actions that a prompt offers, in the words of a kind of task."""
    return list(((ACTIONS if search else BASIC_ACTIONS) | REWORDED.get(kind, {})).values())


def declarations(engine: str, search: bool, kind: TaskKind = "question") -> list[dict[str, Any]]:
    """Declare the actions as tools, in the shape that chat templates and OpenAI's API take."""
    tools = []
    for action in offered_actions(search, kind):
        argument = {"type": "string", "description": action.tool.argument.format(engine=engine)}
        parameters = {
            "type": "object",
            "properties": {action.parameter: argument},
            "required": [] if action.optional else [action.parameter],
        }
        function = {"name": action.name, "description": action.tool.summary}
        tools.append({"type": "function", "function": function | {"parameters": parameters}})
    return tools
