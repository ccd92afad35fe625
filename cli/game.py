"""The terminal game: read a line, play it, show what came back."""

import re
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from random import Random
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.lexers import PygmentsLexer
from pygments.lexers.sql import SqlLexer
from rich.box import SIMPLE_HEAD
from rich.table import Column, Table
from rich.text import Text

from sql_env.agents.heuristic import heuristic_reply
from sql_env.cli.terminal import console
from sql_env.errors import UsageError, validated
from sql_env.models import (
    Connection,
    Progress,
    RewardBreakdown,
    SQLAction,
    SQLObservation,
    TurnProgress,
)
from sql_env.server.actions.reading import typed_text
from sql_env.server.actions.table import ACTIONS
from sql_env.server.engines.render import counted, literal
from sql_env.server.episode.checks import checks_of
from sql_env.server.grading.compare.miss import explanation_of
from sql_env.vocabulary import TaskKind

_BAR_CELLS = 20
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CHECK_STYLES = {"right": "green", "partial": "blue", "wrong": "yellow"}
_LEVEL_STYLES = {"easy": "green", "medium": "blue", "hard": "yellow", "expert": "red"}
_RULES = {
    "practice": "Each query is scored, and a correct one ends the episode.",
    "exam": "Only `answer SQL` is scored.",
}
_NOT_KEPT = "Each shows what it would change, and nothing is kept."
_RULES_OF_KINDS: dict[TaskKind, dict[str, str]] = {
    "repair": {
        mode: f"{rule} A wrong one earns only what it gains over the faulty SQL."
        for mode, rule in _RULES.items()
    },
    "write": {
        "practice": "Each INSERT, UPDATE or DELETE is scored, and a correct one ends the episode. "
        f"{_NOT_KEPT} A SELECT only looks.",
        "exam": f"Try INSERT, UPDATE or DELETE statements. {_NOT_KEPT} {_RULES['exam']}",
    },
    "dialogue": {
        "practice": "Each query is scored, and a correct one brings the next question.",
        "exam": "Only `answer SQL` is scored. It brings the next question, and scores come last.",
    },
}
_CHANGE_COLUMNS = ["table", "change", "row"]
_HELP = {
    "SELECT ...": "Run a query. Alt+Enter starts a new line, and Tab completes a name",
    **{f"{name} {a.parameter.upper()}": a.tool.summary.rstrip(".") for name, a in ACTIONS.items()},
    "/task": "Show the question and the schema again",
    "/hint": "Show the hint",
    "/transcript": "Show what the model sees",
    "/baseline": "Watch a rule-based agent play this task",
    "/retry": "Start this task again",
    "/next [ID]": "Go to a random task, or to this one",
    "/quit": "Leave, as Ctrl+D does",
}
# A line that starts with a verb is sent as a typed action, as the web page's buttons are.
_VERB = re.compile(rf"((?a:{'|'.join(ACTIONS)}))\b\s*(.*)", re.I | re.S)


class Game:
    """A person's episodes, one after another, on one connection."""

    _episode: Progress

    def __init__(self, connection: Connection, options: Mapping[str, Any]) -> None:
        """Take reset's options, whose `seed` fixes every draw."""
        self._connection = connection
        self._options = options
        self._seed: int | None = options["seed"]
        self._explained: TaskKind | None = None

    @property
    def _latest(self) -> SQLObservation:
        return self._episode.latest

    @property
    def _is_secret(self) -> bool:
        """An exam shows no verdict before its end, here as in the transcript."""
        return self._options["mode"] == "exam" and not self._latest.done

    async def run(self, task_id: str | None) -> None:
        await self._start(task_id)
        async for line in self._typed_lines() if sys.stdin.isatty() else _piped_lines():
            if line in ("/quit", "quit", "exit"):
                return
            try:
                if line:
                    await self._handle(line)
            except UsageError as error:
                _show_problem(str(error))

    async def _handle(self, line: str) -> None:
        match line.split(maxsplit=1):
            case ["/help" | "help" | "?"]:
                for usage, meaning in _HELP.items():
                    _print(_text(f"{usage:15}", "cyan"), _text(meaning))
            case ["/task"]:
                _show_task(self._episode, self._is_secret)
            case ["/hint"]:
                is_off = self._options["mode"] == "exam" and "hints" not in self._options
                none = (
                    "An exam has no hints without --hints." if is_off else "This task has no hint."
                )
                _show_note(self._latest.hint or none)
            case ["/transcript"]:
                _show_transcript(self._latest)
            case ["/baseline"]:
                await self._watch_baseline()
            case ["/retry"]:
                await self._start(self._latest.task_id)
            case ["/next", *task_id]:
                await self._start(*task_id)
            case [word, *_] if word.startswith("/") and not word.startswith("/*"):
                raise UsageError(f"{line[:80]} is not a command. /help lists them.")
            case _:
                await self._step(line)

    async def _start(self, task_id: str | None = None) -> None:
        await self._reset(task_id)
        _show_task(self._episode, self._is_secret)
        if self._explained != self._latest.kind:
            self._explained = self._latest.kind
            rule = _RULES_OF_KINDS.get(self._latest.kind, _RULES)[self._options["mode"]]
            _show_note(f"Type SQL, `describe TABLE`, `sample TABLE` or /help. {rule}")

    async def _reset(self, task_id: str | None) -> None:
        choice: dict[str, Any] = {"seed": self._seed}
        if task_id is not None:
            choice = {"task_id": task_id, "split": None, "difficulty": None}
        opening = await self._connection.reset(**{**self._options, **choice})
        self._episode = Progress(opening)
        if task_id is None and self._seed is not None:
            self._seed = Random(self._seed).getrandbits(48)

    async def _step(self, line: str) -> None:
        if self._latest.done:
            raise UsageError("The episode is over. Type /next, /retry or /quit.")
        verb = _VERB.fullmatch(line)
        if verb and not verb[2] and verb[1].lower() in self._need_sql():
            raise UsageError(f"Write the SQL after {verb[1]}. No step was spent.")
        if verb is None:
            return await self._play(line)
        kind = verb[1].lower()
        fields = {"action_type": kind, "action_description": typed_text(kind, verb[2])}
        return await self._play(validated(SQLAction, fields))

    def _need_sql(self) -> tuple[str, ...]:
        """Name the verbs that are a slip alone. After a result, `answer` submits the last query."""
        return ("query",) if self._latest.result_columns else ("query", "answer")

    async def _play(self, action: SQLAction | str) -> None:
        self._episode.add(await self._connection.step(action))
        _show_step(self._episode, self._is_secret)

    async def _watch_baseline(self) -> None:
        await self._reset(self._latest.task_id)
        while not self._latest.done:
            reply = heuristic_reply(self._latest)
            _show_move("baseline", reply)
            await self._play(reply)

    async def _typed_lines(self) -> AsyncIterator[str]:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session: PromptSession[str] = PromptSession(
            lexer=PygmentsLexer(SqlLexer),
            key_bindings=keys,
            completer=WordCompleter(self._words, ignore_case=True, pattern=re.compile(r"/?\w+")),
            complete_while_typing=False,
        )
        while True:
            try:
                yield (await session.prompt_async([("bold", self._prompt())])).strip()
            except KeyboardInterrupt:
                continue  # as in a shell, it drops the line
            except EOFError:
                return

    def _prompt(self) -> str:
        latest = self._latest
        place = f"{latest.turn + 1}/{latest.turn_count}, " if latest.turn_count > 1 else ""
        return "over> " if latest.done else f"{place}{latest.steps_left} left> "

    def _words(self) -> list[str]:
        verbs = [usage.split()[0] for usage in _HELP]
        return sorted({*verbs, *re.findall(r"[^\W\d]\w+", self._latest.schema)})


async def _piped_lines() -> AsyncIterator[str]:
    for raw in sys.stdin.buffer:
        if line := raw.decode("utf-8-sig", errors="replace").strip():
            _show_move("you", line)
            yield line


def _show_task(episode: Progress, is_secret: bool) -> None:
    observation = episode.latest
    level = observation.difficulty
    _print()
    _print(_text(observation.task_id, "bold"), _text(level, _LEVEL_STYLES.get(level, "")))
    for line in observation.schema.splitlines():
        table = _text(line, "dim")
        table.highlight_regex(r"^.+?(?= \(|:)", "not dim cyan")
        _print(table)
    _print()
    _show_turns(episode.turns[: observation.turn], is_secret)
    _show_question(episode)
    if observation.faulty_query:
        _show_note("This SQL is faulty:")
        _print(_text(observation.faulty_query, "yellow"))
        _show_note("It gives:")
        _print(_text(observation.faulty_result or ""))
    _print()


def _show_note(note: str) -> None:
    _print(_text(note, "dim"))


def _show_problem(message: str) -> None:
    _print(_text(message, "red"))


def _show_move(player: str, line: str) -> None:
    _print(_text(f"{player}>", "bold"), _text(line))


def _show_step(episode: Progress, is_secret: bool) -> None:
    observation = episode.latest
    if observation.error:
        _show_problem(f"Error: {observation.error.message}")
    elif observation.result_columns is None:
        _print(_text(observation.feedback or observation.messages[-1]["content"]))
    else:
        _show_rows(observation)
    if observation.reward_breakdown and not is_secret:
        _show_score(observation.reward_breakdown, observation)
    if episode.has_moved_on:
        _print()
        _show_turns(episode.turns[: observation.turn], is_secret)
        _show_question(episode)
    if observation.done:
        _show_ending(episode)
    _print()


def _show_transcript(observation: SQLObservation) -> None:
    for message in observation.messages:
        _print(_text(f"[{message['role']}]", "cyan"))
        _print(_text(message["content"], "yellow" if message["role"] == "assistant" else "dim"))
    trainable = _text(f"{sum(observation.loss_mask):,} trainable", "yellow")
    _print(trainable, _text(f"of {len(observation.tokens):,} tokens"))


def _show_question(episode: Progress) -> None:
    asked, count = episode.turns[episode.latest.turn].asked, len(episode.turns)
    place = [_text(f"Question {asked.turn + 1} of {count}:", "cyan")] if count > 1 else []
    _print(*place, _text(asked.task_description, "bold"))
    if asked.now:
        _show_note(f"Current date: {asked.now}")
    if asked.evidence:
        _show_note(f"Evidence: {asked.evidence}")


def _show_turns(turns: Sequence[TurnProgress], is_secret: bool) -> None:
    """Show how each of these questions of a dialogue went."""
    for number, turn in enumerate(turns, 1):
        outcome = _text(f"{turn.best_score:.2f}", "green" if turn.is_correct else "yellow")
        shown = _text("?", "dim") if is_secret else outcome
        _print(_text(f"{number}. {turn.asked.task_description}", "dim"), shown)


def _show_ending(episode: Progress) -> None:
    last, solved = episode.latest, sum(turn.is_correct for turn in episode.turns)
    title = "Out of steps." if last.truncated else "Not correct."
    if last.turn_count > 1:
        _print()
        _show_turns(episode.turns[: last.turn + 1], is_secret=False)
        title = f"{solved} of {last.turn_count} correct."
    verdict = ("Correct!", "bold green") if solved == last.turn_count else (title, "bold yellow")
    _print(_text(*verdict), _text(f"{_final_score(episode)}. Type /next, /retry or /quit."))


def _show_rows(observation: SQLObservation) -> None:
    rows, total = observation.result_preview or [], observation.result_row_count or 0
    headers = [Column(_text(name), overflow="fold") for name in observation.result_columns or ()]
    table = Table(*headers, box=SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(_text(literal(value)) for value in row.values()))
    count = (f"first {len(rows)} of " if len(rows) < total else "") + counted(total, "row")
    are_changes = observation.kind == "write" and observation.result_columns == _CHANGE_COLUMNS
    if rows or not are_changes:
        console().print(table)
    _show_note(f"{count} that would change. Nothing is kept." if are_changes else count)


def _show_score(score: RewardBreakdown, step: SQLObservation) -> None:
    checks = checks_of(step)
    width = max(len(check.name) for check in checks)
    for check in checks:
        full, colour = round(_BAR_CELLS * check.share), _CHECK_STYLES[check.state]
        bar = Text.assemble(("█" * full, colour), ("·" * (_BAR_CELLS - full), "dim"))
        _print(_text(check.name.ljust(width)), bar, _text(check.remark, colour))
    _print(_text(f"This query scores {score.total_reward:.2f}", "bold"))
    if step.miss:
        explanation = explanation_of(step.miss, step.kind)
        reason = Text.assemble((f"{explanation.title}. ", "bold yellow"), explanation.text)
        console().print(reason, soft_wrap=False)


def _final_score(episode: Progress) -> str:
    """State the final score, and why, if it is not the score of the last query."""
    observation = episode.latest
    final, last = observation.final_score or 0.0, observation.reward_breakdown
    if observation.turn_count > 1:
        mean = round(sum(turn.best_score for turn in episode.turns) / observation.turn_count, 6)
        why = "after penalties" if final < mean else f"the mean of {observation.turn_count}"
        return f"Final score {final:.2f}, {why}"
    if final > (last.total_reward if last else 0.0):
        return f"Final score {final:.2f}, from an earlier, better query"
    if last and final < last.total_reward:
        return f"Final score {final:.2f}, after penalties"
    return f"Final score {final:.2f}"


def _text(content: str, style: str = "") -> Text:
    """Text from a database or a task file must not reach the terminal as a control sequence."""
    return Text(_CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", content), style)


def _print(*parts: Text) -> None:
    console().print(*parts)
