"""What the environment says to the agent: a style's templates, filled in."""

from functools import cache

from sql_env.models import ResetOptions
from sql_env.server.actions.reading import as_reply
from sql_env.server.actions.table import Command, offered_actions
from sql_env.server.engines.render import counted
from sql_env.server.episode.schemas import ShownSchema
from sql_env.server.episode.styles import Style
from sql_env.server.kinds import Question
from sql_env.server.verifier import Verdict
from sql_env.vocabulary import BuiltInStyle, TaskKind

_ANSWER = {"commands": "ANSWER", "tags": "<solution>", "tools": "`answer`"}


def opening(
    style: Style, kind: Question, schema: ShownSchema, options: ResetOptions
) -> tuple[str, str]:
    """The system prompt and the first question."""
    database = kind.task.database
    values = _asking(kind.turns()[0], options) | {
        "engine": database.engine.name,
        "db_id": database.name,
        "schema": schema.text,
        "purpose": kind.purpose.format(engine=database.engine.name),
        "actions": _usages(style.base, schema.is_wide, kind.task.kind),
        "rules": _rules(style.base, kind, options),
    }
    return style.say("system", **values).rstrip("\n"), style.say("question", **values)


def next_question(style: Style, asked: Question, options: ResetOptions) -> str:
    return style.say("next_question", **_asking(asked, options))


def _asking(asked: Question, options: ResetOptions) -> dict[str, object]:
    return {
        "question": asked.statement(),
        "evidence": asked.task.evidence or "",
        "hint": (options.hints and asked.task.hint) or "",
        "steps": counted(options.max_steps, "step"),
        "max_steps": options.max_steps,
    }


@cache
def _usages(base: BuiltInStyle, wide: bool, kind: TaskKind) -> str:
    lines = []
    for action in offered_actions(wide, kind):
        argument = f"<{action.parameter}>" if base == "commands" else action.parameter.upper()
        if base != "single_turn" or action.ends_episode:
            lines.append(f"{as_reply(Command(action.name, argument), base)} {action.effect}")
    return "\n".join(lines)


def _rules(base: BuiltInStyle, kind: Question, options: ResetOptions) -> str:
    rules = [kind.hidden_rule] if options.verifier == "robust" else []
    if base in _ANSWER:
        rule = kind.exam_rule if options.mode == "exam" else kind.practice_rule
        rules.insert(0, rule.format(answer=_ANSWER[base]))
    return " ".join(rules)


def feedback(
    style: Style, text: str, verdict: Verdict | None, steps_left: int, *, corrects: bool
) -> str:
    """The response to a step. `corrects` says that the agent is to be reminded of the form."""
    return style.say(
        "observation",
        result=text,
        verdict=_verdict(style, verdict, steps_left) if verdict else "",
        correction=style.say("correction", steps_left=steps_left) if corrects else "",
        reminder=style.say("reminder", steps_left=steps_left) if steps_left == 1 else "",
        steps_left=steps_left,
    )


def _verdict(style: Style, verdict: Verdict, steps_left: int) -> str:
    score = verdict.score
    return style.say(
        "correct" if verdict.correct else "incorrect",
        score=f"{score.total:.2f}",
        columns=f"{score.column:.2f}",
        rows=f"{score.row:.2f}",
        values=f"{score.value:.2f}",
        miss=verdict.miss or "",
        steps_left=steps_left,
    )
