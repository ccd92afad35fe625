"""How the terminal game looks."""

import re
from collections.abc import Mapping

from rich.box import SIMPLE_HEAD
from rich.table import Column, Table
from rich.text import Text

from sql_env.cli.play_episode import PlayedEpisode
from sql_env.cli.terminal import console
from sql_env.models import RewardBreakdown, SQLObservation
from sql_env.server.engines.render import counted, literal
from sql_env.server.episode.checks import checks_of
from sql_env.server.episode.responses import parted
from sql_env.server.grading.explanations import explanation_of
from sql_env.vocabulary import Mode, TaskKind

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


def show_task(episode: PlayedEpisode) -> None:
    observation = episode.latest
    level = observation.difficulty
    _print()
    _print(_text(observation.task_id, "bold"), _text(level, _LEVEL_STYLES.get(level, "")))
    for line in observation.schema.splitlines():
        table = _text(line, "dim")
        table.highlight_regex(r"^.+?(?= \(|:)", "not dim cyan")
        _print(table)
    _print()
    _show_turns(episode, len(episode.turns) - 1)
    _show_question(episode)
    if observation.faulty_query:
        show_note("This SQL is faulty:")
        _print(_text(observation.faulty_query, "yellow"))
        show_note("It gives:")
        _print(_text(observation.faulty_result or ""))
    _print()


def show_welcome(mode: Mode, kind: TaskKind) -> None:
    rule = _RULES_OF_KINDS.get(kind, _RULES)[mode]
    show_note(f"Type SQL, `describe TABLE`, `sample TABLE` or /help. {rule}")


def show_help(usages: Mapping[str, str]) -> None:
    for usage, meaning in usages.items():
        _print(_text(f"{usage:15}", "cyan"), _text(meaning))


def show_note(note: str) -> None:
    _print(_text(note, "dim"))


def show_problem(message: str) -> None:
    _print(_text(message, "red"))


def show_move(player: str, line: str) -> None:
    _print(_text(f"{player}>", "bold"), _text(line))


def show_step(episode: PlayedEpisode) -> None:
    observation = episode.latest
    if observation.error:
        show_problem(f"Error: {observation.error.message}")
    elif observation.result_columns is None:
        message = observation.messages[-1]["content"]
        _print(_text(parted(observation)[0] if episode.has_moved_on else message))
    else:
        _show_rows(observation)
    if observation.reward_breakdown and not episode.is_secret:
        _show_score(observation.reward_breakdown, observation)
    if episode.has_moved_on:
        _print()
        _show_turns(episode, observation.turn)
        _show_question(episode)
    if observation.done:
        _show_ending(episode)
    _print()


def show_transcript(observation: SQLObservation) -> None:
    for message in observation.messages:
        _print(_text(f"[{message['role']}]", "cyan"))
        _print(_text(message["content"], "yellow" if message["role"] == "assistant" else "dim"))
    trainable = _text(f"{sum(observation.loss_mask):,} trainable", "yellow")
    _print(trainable, _text(f"of {len(observation.tokens):,} tokens"))


def _show_question(episode: PlayedEpisode) -> None:
    count, turn = episode.latest.turn_count, episode.turns[-1]
    place = [_text(f"Question {len(episode.turns)} of {count}:", "cyan")] if count > 1 else []
    _print(*place, _text(turn.question, "bold"))
    # An observation has the date and BIRD's evidence only in its prompt.
    for evidence in re.findall(r"^(?:Current date|Evidence): .*", turn.prompt, re.M):
        show_note(evidence)


def _show_turns(episode: PlayedEpisode, count: int) -> None:
    """How each of a dialogue's first questions went."""
    for number, turn in enumerate(episode.turns[:count], 1):
        outcome = _text(f"{turn.best:.2f}", "green" if turn.is_correct else "yellow")
        shown = _text("?", "dim") if episode.is_secret else outcome
        _print(_text(f"{number}. {turn.question}", "dim"), shown)


def _show_ending(episode: PlayedEpisode) -> None:
    last, solved = episode.latest, sum(turn.is_correct for turn in episode.turns)
    title = "Out of steps." if last.truncated else "Not correct."
    if last.turn_count > 1:
        _print()
        _show_turns(episode, last.turn_count)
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
    show_note(f"{count} that would change. Nothing is kept." if are_changes else count)


def _show_score(score: RewardBreakdown, step: SQLObservation) -> None:
    checks = checks_of(score, step.miss, step.kind, step.faulty_query is not None)
    width = max(len(check.name) for check in checks)
    for check in checks:
        full, colour = round(_BAR_CELLS * check.share), _CHECK_STYLES[check.state]
        bar = Text.assemble(("█" * full, colour), ("·" * (_BAR_CELLS - full), "dim"))
        _print(_text(check.name.ljust(width)), bar, _text(check.remark, colour))
    parts = (
        f"(columns {score.column_score:.2f}, rows {score.row_score:.2f}, "
        f"values {score.value_score:.2f})"
    )
    _print(_text(f"This query scores {score.total_reward:.2f}", "bold"), _text(parts, "dim"))
    if step.miss:
        explanation = explanation_of(step.miss, step.kind)
        reason = Text.assemble((f"{explanation.title}. ", "bold yellow"), explanation.text)
        console().print(reason, soft_wrap=False)


def _final_score(episode: PlayedEpisode) -> str:
    """Says why, where it is not the score of the last query."""
    observation = episode.latest
    final, last = observation.final_score or 0.0, observation.reward_breakdown
    if observation.turn_count > 1:
        mean = round(sum(turn.best for turn in episode.turns) / observation.turn_count, 6)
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
