"""MCP's tools, for every transport. Each action is one ordinary step of an episode."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from random import Random
from typing import Any, Protocol, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, create_model

from sql_env.errors import NotFoundError, UsageError, validated
from sql_env.models import SQLAction, SQLObservation
from sql_env.options import Name
from sql_env.server.actions.reading import typed_text
from sql_env.server.actions.table import Action, ToolText, offered_actions
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import Episode
from sql_env.server.episode.styles import for_tool_users
from sql_env.vocabulary import Difficulty, EngineName, StopReason, TaskKind

_TASK = "Answer a question by writing SQL for a {engine} database. Call `question` to read it."
_NEXT = "Then `next_question` starts another episode."
_EXPLORE = (
    f"{_TASK} Explore with `describe`, `sample` and `query`, each of which costs a step, "
    f"and finish with `answer`. {_NEXT}"
)
_ONE_STEP = f"{_TASK} You have one step, so do not explore: call `answer`. {_NEXT}"

# A client reads its instructions and tools once, and its next task may be of another kind. So a
# kind only adds to a question's words, and all of them stay true.
_WRITES = "INSERT, UPDATE or DELETE statements"
_MORE_INSTRUCTIONS: dict[TaskKind, str] = {
    "repair": " A repair task comes with faulty SQL: answer with SQL that is right.",
    "write": f" A write task asks for a change to the data: answer it with {_WRITES}.",
    "dialogue": " A dialogue asks several questions: until the last, `answer` brings the next.",
}
_OR_WRITES = f". In a write task, {_WRITES}"
_MORE_OF_TOOLS: dict[tuple[TaskKind, str], ToolText] = {
    ("write", "query"): ToolText(
        f" In a write task it also takes {_WRITES}: it shows what would change, and undoes it.",
        f"{_OR_WRITES} too",
    ),
    ("write", "answer"): ToolText(f" In a write task, submit {_WRITES}.", f"{_OR_WRITES} instead"),
    ("dialogue", "answer"): ToolText(
        " In a dialogue the episode ends only after the last question: until then, the result "
        "holds the next one.",
        "",
    ),
}

_VERDICT = ("reward", "correct", "miss", "reward_breakdown")
_OUTCOME = {
    *_VERDICT,
    "done",
    "task_id",
    "turn",
    "turn_count",
    "steps_left",
    "error",
    "final_score",
    "stop_reason",
}


class Tool(TypedDict):
    """A tool's declaration, in MCP's words."""

    name: str
    description: str
    inputSchema: dict[str, Any]
    annotations: dict[str, bool]


class CallToolResult(TypedDict):
    """A tool's result, in MCP's words."""

    content: list[dict[str, str]]
    structuredContent: dict[str, Any]
    isError: bool


@dataclass(frozen=True, slots=True)
class Asked:
    """What an episode has asked, as the tools need to know it."""

    kind: TaskKind
    engine: EngineName
    turn_count: int
    questions: tuple[str, ...]
    """Each question so far, in the transcript's words. The first comes with the tables."""
    names_engine: bool
    """The text names the engine, since the client's instructions may have named another."""
    stop_reason: StopReason | None
    search: bool
    """The reset asked for the `search` tool."""

    @classmethod
    def of(cls, resources: Resources, episode: Episode) -> Self:
        task, questions = resources.catalogue.get(episode.task_id), tuple(episode.prompts)
        engine = episode.options.engine or task.database.engine.dialect
        names_engine = len({*resources.engines(), ENGINES[engine]}) > 1
        return cls(
            task.kind,
            engine,
            episode.turn_count,
            questions,
            names_engine,
            episode.stop_reason,
            episode.options.search,
        )

    @property
    def text(self) -> str:
        """The `question` tool's result, with the earlier questions that this one may build on."""
        opening = f"The database is {ENGINES[self.engine].name}.\n" * self.names_engine
        if self.turn_count == 1:
            return opening + self.questions[0]
        number, count = len(self.questions), self.turn_count
        place = f"This is a dialogue. Answer the last question above, which is {number} of {count}."
        more = " The result of `answer` brings the next." if number < count else ""
        return opening + "\n\n".join([*self.questions, place + more])


class EpisodeHandle(Protocol):
    """One client's episode, wherever it is kept."""

    async def reset(self, options: Mapping[str, Any]) -> SQLObservation: ...
    async def step(self, action: SQLAction) -> SQLObservation: ...
    def asked(self) -> Asked:
        """Raise UsageError if there is no episode."""


class NamedEpisode(EpisodeHandle, Protocol):
    """An episode that is kept between requests, and found by its id."""

    id: str | None


class _Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", title="Arguments")


class _Choice(_Arguments):
    task_id: str | None = Field(None, description="One task, such as ecommerce/1")
    split: str | None = Field(None, description="Sample a task from this split")
    difficulty: Difficulty | None = Field(None, description="Sample a task of this difficulty")


class _Named(BaseModel):
    episode_id: Name | None = None


@dataclass(frozen=True)
class _Tool:
    arguments: type[_Arguments]
    description: str

    @cached_property
    def schema(self) -> dict[str, Any]:
        return self.arguments.model_json_schema()


def _tool_for(action: Action, kind: TaskKind, engine: EngineName) -> _Tool:
    more = _MORE_OF_TOOLS.get((kind, action.name), ToolText("", ""))
    meaning = action.mcp.argument.format(engine=ENGINES[engine].name) + more.argument
    field: Any = (str, Field("" if action.optional else ..., description=meaning))
    arguments = create_model("Arguments", __base__=_Arguments, **{action.parameter: field})
    return _Tool(arguments, action.mcp.summary + more.summary)


@cache
def _actions_for(kind: TaskKind, engine: EngineName, search: bool) -> dict[str, _Tool]:
    return {action.name: _tool_for(action, kind, engine) for action in offered_actions(search)}


_ACTIONS = _actions_for("question", DEFAULT_ENGINE.dialect, search=False)
_QUESTIONS = {
    "question": _Tool(_Arguments, "Show the question and its database's tables. Costs no step."),
    "next_question": _Tool(_Choice, "Leave this episode, start another, and show its question."),
}


class EpisodeTools:
    """The tools of an agent in training, which cannot reset: its trainer does that."""

    instructions: str | None = None
    _tools = _ACTIONS

    def __init__(self, episode: EpisodeHandle) -> None:
        self._episode = episode

    def tools(self, engine: EngineName = DEFAULT_ENGINE.dialect) -> list[Tool]:
        """List the tools, worded for the episode under way, or else for a question on `engine`."""
        harmless = {"destructiveHint": False, "openWorldHint": False}
        return [
            Tool(
                name=name,
                description=tool.description,
                inputSchema=tool.schema,
                annotations=harmless,
            )
            for name, tool in self._offered(engine).items()
        ]

    async def call(self, name: str, arguments: Mapping[str, Any]) -> CallToolResult:
        """Call a tool. An agent's mistake is a result with `isError`, and a caller's raises."""
        tools = self._tools if name in self._tools else self._offered(DEFAULT_ENGINE.dialect)
        if name not in tools:
            raise NotFoundError(f"No tool {name[:80]!r}. Choose from: {', '.join(tools)}")
        return await self._perform(name, validated(tools[name].arguments, arguments))

    def _offered(self, engine: EngineName) -> dict[str, _Tool]:
        with suppress(UsageError):
            asked = self._episode.asked()
            return self._tools | _actions_for(asked.kind, asked.engine, asked.search)
        return self._tools | _actions_for("question", engine, search=False)

    async def _perform(self, name: str, arguments: _Arguments) -> CallToolResult:
        [text] = arguments.model_dump().values()
        action = validated(
            SQLAction, {"action_type": name, "action_description": typed_text(name, text)}
        )
        observation = await self._episode.step(action)
        last = observation.messages[-1]
        # Past `max_tokens` there is no room for the environment's turn.
        lines = [for_tool_users(last["content"])] if last["role"] != "assistant" else []
        if observation.done:
            lines.append(f"The episode is over ({observation.stop_reason}).")
        failed = observation.error is not None
        return _result("\n".join(lines), self._outcome(observation), failed=failed)

    def _outcome(self, observation: SQLObservation) -> dict[str, Any]:
        outcome = observation.model_dump(mode="json", include=_OUTCOME)
        if error := outcome["error"]:
            error["message"] = for_tool_users(error["message"])
        return outcome


class StandaloneTools(EpisodeTools):
    """The tools of a client that has nothing else, with two more to read and draw questions.

    `options` are reset's. A `task_id` fixes the first task, and a `seed` every one.
    """

    instructions = _EXPLORE.format(engine=DEFAULT_ENGINE.name)
    _tools = _ACTIONS | _QUESTIONS

    def __init__(self, episode: EpisodeHandle, options: Mapping[str, Any]) -> None:
        super().__init__(episode)
        self._options = {"mode": "exam", **options}
        if options.get("search"):  # A client with no session lists them before any episode starts.
            self._tools = self._tools | _actions_for(
                "question", DEFAULT_ENGINE.dialect, search=True
            )

    async def start(self, **choice: Any) -> None:
        """Start an episode, and word the instructions for it."""
        options = {**self._options, "view": "text"}
        if "task_id" in choice:
            options |= {"split": None, "difficulty": None}
        opening = await self._episode.reset(options | choice)
        usual = _ONE_STEP if opening.reply_style == "single_turn" else _EXPLORE
        more = _MORE_INSTRUCTIONS.get(opening.kind, "")
        self.instructions = usual.format(engine=ENGINES[opening.engine].name) + more
        self._options.pop("task_id", None)
        if (seed := self._options.get("seed")) is not None:
            self._options["seed"] = Random(seed).getrandbits(48)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> CallToolResult:
        """Call a tool. No trainer is there to catch a UsageError, so the model is shown it."""
        try:
            return await super().call(name, arguments)
        except UsageError as error:
            return _result(str(error), failed=True)

    async def _perform(self, name: str, arguments: _Arguments) -> CallToolResult:
        if name == "next_question":
            await self.start(**arguments.model_dump(exclude_none=True))
        if name in _QUESTIONS:
            return _result(self._episode.asked().text)
        try:
            return await super()._perform(name, arguments)
        except UsageError:
            # The environment's own error advises a reset, which this client cannot call.
            if reason := self._episode.asked().stop_reason:
                raise UsageError(f"The episode is over ({reason}): call next_question") from None
            raise

    def _outcome(self, observation: SQLObservation) -> dict[str, Any]:
        """Leave out an exam's verdicts before its last question, as the model may read this."""
        outcome = super()._outcome(observation)
        is_early = observation.correct is not None and not observation.done
        is_secret = is_early and self._options["mode"] == "exam"
        return outcome | dict.fromkeys(_VERDICT) if is_secret else outcome


class StatelessTools(StandaloneTools):
    """The tools of a client that has no session, so that each call names its episode.

    `episode` has a new id, which is used if the call starts an episode.
    """

    _episode: NamedEpisode

    def tools(self, engine: EngineName = DEFAULT_ENGINE.dialect) -> list[Tool]:
        tools = super().tools(engine)
        for tool in tools:
            schema, may_start = tool["inputSchema"], tool["name"] in _QUESTIONS
            meaning = "As an earlier result gave it" + ". Leave it out at first" * may_start
            named = {"episode_id": {"type": "string", "description": meaning}}
            tool["inputSchema"] = schema | {
                "properties": schema["properties"] | named,
                "required": schema.get("required", []) + ([] if may_start else ["episode_id"]),
            }
        return tools

    async def call(self, name: str, arguments: Mapping[str, Any]) -> CallToolResult:
        try:
            episode_id = validated(_Named, arguments).episode_id
        except UsageError as error:
            return _result(str(error), failed=True)
        if not episode_id and name in self._tools.keys() - _QUESTIONS:
            return _result("Give the episode_id, which `question` tells you", failed=True)
        self._episode.id = episode_id or self._episode.id
        name = "next_question" if name == "question" and not episode_id else name
        result = await super().call(name, {k: v for k, v in arguments.items() if k != "episode_id"})
        if name not in _QUESTIONS or result["isError"]:
            return result
        text = f"{result['structuredContent']['text']}\n\nepisode_id: {self._episode.id}"
        return _result(text, {"episode_id": self._episode.id})


def _result(
    text: str, outcome: Mapping[str, Any] | None = None, *, failed: bool = False
) -> CallToolResult:
    # Some clients show a model only the structured content, so the text is in it too.
    return CallToolResult(
        content=[{"type": "text", "text": text}],
        structuredContent={"text": text, **(outcome or {})},
        isError=failed,
    )
