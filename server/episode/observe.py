"""An episode as its caller sees it."""

from collections.abc import Callable, Iterable
from typing import Any

from sql_env.models import Attempt, RewardBreakdown, SQLObservation, SQLState
from sql_env.server.actions.perform import Outcome
from sql_env.server.actions.table import declarations
from sql_env.server.engines import render
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import Episode, loss_mask_of, messages_of, tokens_of
from sql_env.server.reward import Score

Convert = Callable[[Iterable[int]], Any]

_NOTHING = Outcome("")


def observation_of(
    resources: Resources,
    episode: Episode,
    convert: Convert,
    appended: int,
    outcome: Outcome = _NOTHING,
    reward: float | None = None,
) -> SQLObservation:
    """`appended` is how many segments are new, which are all that the delta view holds."""
    options, stop_reason = episode.options, episode.stop_reason
    task = resources.task_of(episode)
    asked = task.turns()[episode.turn]
    segments = episode.segments[-appended:] if options.view == "delta" else episode.segments
    tokens = None if options.view == "text" else tokens_of(segments)
    result, verdict = outcome.result, outcome.verdict
    names = render.distinct_names(result.columns) if result else []
    base, engine = resources.styles[options.style].base, task.database.engine.name
    return SQLObservation(
        reward=reward,
        done=stop_reason is not None,
        messages=messages_of(segments),
        tokens=None if tokens is None else convert(tokens),
        loss_mask=None if tokens is None else convert(loss_mask_of(segments)),
        token_offset=0 if tokens is None else episode.token_count - len(tokens),
        tokenizer_id=resources.chat.fingerprint,
        reply_style=base,
        tools=declarations(engine, episode.schema.is_wide, task.kind) if base == "tools" else None,
        episode_id=episode.id,
        task_id=task.id,
        difficulty=task.difficulty,
        kind=task.kind,
        engine=task.database.engine.dialect,
        task_description=asked.question,
        faulty_query=task.faulty_query,
        faulty_result=episode.symptom,
        turn=episode.turn,
        turn_count=episode.turn_count,
        schema=episode.schema.text,
        hint=asked.hint if options.hints else None,
        result_columns=names if result else None,
        result_preview=render.preview(result, names, resources.prepared.limits) if result else None,
        result_row_count=result.row_count if result else None,
        error=outcome.error,
        reward_breakdown=breakdown_of(verdict.score) if verdict else None,
        correct=verdict.correct if verdict else None,
        miss=verdict.miss if verdict else None,
        steps_left=episode.steps_left,
        final_score=episode.final_score if stop_reason else None,
        stop_reason=stop_reason,
        truncated=stop_reason in ("max_steps", "max_tokens"),
    )


def breakdown_of(score: Score) -> RewardBreakdown:
    return RewardBreakdown(
        column_score=score.column,
        row_score=score.row,
        value_score=score.value,
        total_reward=score.total,
    )


def state_of(episode: Episode | None, convert: Convert) -> SQLState:
    if episode is None:
        return SQLState(history_tokens=convert([]))
    return SQLState(
        episode_id=episode.id,
        step_count=episode.step_count,
        history_messages=messages_of(episode.segments),
        history_tokens=convert(tokens_of(episode.segments)),
        current_action_type=episode.action_type,
        task_id=episode.task_id,
        attempts=[Attempt(query=sql, score=score) for sql, score in episode.attempts],
        best_score=episode.best_score,
    )
