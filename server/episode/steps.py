"""Records a step in its episode, and shows an episode as an observation or a state."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sql_env.models import Attempt, SQLObservation, SQLState
from sql_env.server.actions.table import declarations
from sql_env.server.engines import render
from sql_env.server.episode.conversation import Conversation, Move
from sql_env.server.episode.perform import Outcome, breakdown_of
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import Episode, loss_mask_of, messages_of, tokens_of
from sql_env.server.grading.compare.credit import Score
from sql_env.server.kinds import Question
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import StopReason, time_text

Convert = Callable[[Iterable[int]], Any]
"""Turns ids into the caller's type: a list, an array or a tensor."""


@dataclass(frozen=True, slots=True)
class RecordedStep:
    """What a step gave, what it earned, and what the agent was told of it."""

    outcome: Outcome
    reward: float | None = None
    feedback: str | None = None


_NO_STEP = RecordedStep(Outcome(""))


def record(
    episode: Episode,
    conversation: Conversation,
    move: Move,
    outcome: Outcome,
    to_come: Sequence[Question],
    grade: Callable[[str], Outcome],
) -> RecordedStep:
    """Add a move and its response to the episode. `to_come` are the questions not yet asked.

    `grade` is for the last query of a question that ends with no answer.
    """
    episode.step_count += 1
    episode.broken_replies += not move.keeps_form
    episode.action_type = move.command.type if move.command else None
    episode.append(move.reply)
    # An agent that repeats a query, or gives one with no verb, may think that it has answered.
    is_unsure = outcome.query and (outcome.query == episode.last_query or not move.keeps_form)
    episode.last_query = outcome.query or episode.last_query

    if ending := _ending(episode, move, outcome):
        outcome = _graded_if_unanswered(episode, outcome, grade)
    verdict = outcome.verdict
    goes_on = bool(ending and to_come)
    if goes_on and episode.options.mode == "exam":
        verdict = None  # It would help with the questions that build on this one.
    steps_left = 0 if ending else episode.steps_left
    advice = ""
    if steps_left == 1 or (steps_left and is_unsure):
        advice = conversation.style.advice(episode.options.mode, episode.last_query)
    text = feedback = conversation.feedback(move, outcome.text, verdict, steps_left, advice)
    if goes_on:
        prompt = conversation.next_question(to_come[0], episode.options)
        text = f"{feedback}\n\n{prompt}"
    else:
        episode.stop_reason = ending

    response = conversation.response(move, text, final=episode.stop_reason is not None)
    # An episode that goes on also needs room for a token of the next reply.
    if not episode.has_room(len(response.tokens) + (episode.stop_reason is None)):
        response, goes_on = conversation.chat.closing(move.reply), False
        episode.stop_reason = episode.stop_reason or "max_tokens"
        outcome = _graded_if_unanswered(episode, outcome, grade)
    graded = outcome.verdict
    gain = episode.add_attempt(outcome.graded_sql, graded.score.total) if graded else 0.0
    if goes_on:
        episode.start_next_turn(prompt)
    episode.append(response)
    return RecordedStep(outcome, episode.reward(gain), feedback)


def _graded_if_unanswered(
    episode: Episode, outcome: Outcome, grade: Callable[[str], Outcome]
) -> Outcome:
    """Add the last query's verdict to a question's last outcome, if the options ask for that."""
    sql = episode.last_query
    if outcome.verdict or not sql or not episode.options.grades_last_query:
        return outcome
    return replace(outcome, graded_sql=sql, verdict=grade(sql).verdict, is_earlier=True)


def _ending(episode: Episode, move: Move, outcome: Outcome) -> StopReason | None:
    """Say why this question is over, if it is."""
    if outcome.verdict and move.command and move.command.action.ends_episode:
        return "answered"
    if outcome.verdict and outcome.verdict.correct:
        return "solved"
    return None if episode.steps_left else "max_steps"


def observation_of(
    resources: Resources,
    episode: Episode,
    task: Task,
    convert: Convert,
    step: RecordedStep = _NO_STEP,
) -> SQLObservation:
    """Show an episode after a step. With no step, even the delta view holds every message."""
    options, stop_reason, outcome = episode.options, episode.stop_reason, step.outcome
    is_delta = options.view == "delta" and step is not _NO_STEP
    segments = episode.segments[-2:] if is_delta else episode.segments
    messages = messages_of(segments)
    tokens = None if options.view == "text" else tokens_of(segments)
    asked, prompt = task.turns()[episode.turn], episode.prompts[-1]
    just_asked = episode.step_count == episode.turn_start
    result, verdict = outcome.result, outcome.verdict
    names = render.distinct_names(result.columns) if result else []
    base, engine = resources.styles[options.style].base, task.database.engine.name
    return SQLObservation(
        reward=step.reward,
        done=stop_reason is not None,
        messages=messages,
        tokens=None if tokens is None else convert(tokens),
        loss_mask=None if tokens is None else convert(loss_mask_of(segments)),
        token_offset=0 if tokens is None else episode.token_count - len(tokens),
        tokenizer_id=resources.chat.fingerprint,
        reply_style=base,
        tools=declarations(engine, episode.offers_search, task.kind) if base == "tools" else None,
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
        hint=asked.hint if options.shows_hints else None,
        evidence=(asked.evidence or None) if just_asked else None,
        now=time_text(task.now) if task.now and not episode.step_count else None,
        prompt=prompt if just_asked and prompt != messages[-1]["content"] else None,
        feedback=step.feedback if just_asked else None,
        submitted_query=outcome.graded_sql if outcome.is_earlier else None,
        result_columns=names if result else None,
        result_preview=render.preview(result, names, resources.prepared.limits) if result else None,
        result_row_count=result.row_count if result else None,
        error=outcome.error,
        reward_breakdown=breakdown_of(verdict.score) if verdict else None,
        correct=verdict.correct if verdict else None,
        miss=verdict.miss if verdict else None,
        overlap=_shares_of(verdict.score) if verdict else None,
        steps_left=episode.steps_left,
        final_score=episode.final_score if stop_reason else None,
        stop_reason=stop_reason,
        truncated=stop_reason in ("max_steps", "max_tokens"),
    )


def _shares_of(score: Score) -> tuple[float, float, float] | None:
    if (shares := score.overlap) is None:
        return None
    return round(shares.columns, 2), round(shares.rows, 2), round(shares.cells, 2)


def state_of(episode: Episode | None, convert: Convert) -> SQLState:
    """Show the episode so far, or an empty state before the first reset."""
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
