"""What a report can add when it has the tasks: each gold, and the rows behind a wrong answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TypeVar

from sql_env.agents.evaluation.records import EpisodeOptions, EpisodeRecord, TurnRecord
from sql_env.agents.evaluation.run_file import RunRecord
from sql_env.datatools.explanation import Findings, explain
from sql_env.errors import DataError, NotFoundError, UsageError
from sql_env.server.episode.resources import Resources
from sql_env.server.grading.leniency import Leniency
from sql_env.server.tasks.task import Task

Record = TypeVar("Record", EpisodeRecord, TurnRecord)


@dataclass(frozen=True, slots=True)
class GoldNote:
    """For one episode. `caution` says where today's data or grader disagrees with the run."""

    turns: tuple[Task, ...] = ()
    """The task's, with their golds."""
    findings: tuple[Findings | None, ...] = ()
    """On each turn's answer, if that is wrong."""
    caution: str | None = None


@dataclass(frozen=True, slots=True)
class NotedRun:
    """A run, with a note on each episode if the tasks were at hand."""

    run: RunRecord
    name: str = ""
    notes: dict[tuple[str, int], GoldNote] = field(default_factory=dict)


def with_gold(
    runs: Sequence[NotedRun], resources: Resources, on_episode: Callable[[], None]
) -> list[NotedRun]:
    """No verdict changes. An episode that lacks its `miss`, as in an older file, gets it."""
    rule = runs[0].run.config.options.verifier
    unknown: list[Exception] = []
    explained = cache(partial(explain, resources.prepared))

    def note_on(episode: EpisodeRecord, options: EpisodeOptions) -> GoldNote:
        try:
            listed = resources.catalogue.get(episode.task_id)
            task = resources.on_engine(listed, options.engine, options.now)
        except (NotFoundError, DataError) as error:
            unknown.append(error)
            return GoldNote(caution=f"No gold is shown. {error}")
        if not episode.question:  # It failed before it began.
            return GoldNote(task.turns())
        if not episode.is_on(task):
            asks = " ".join(turn.question for turn in task.turns())
            return GoldNote(
                caution=f"No gold is shown, as the task has changed. It now asks: {asks}"
            )
        leniency = Leniency(options.decimals, options.allow_extra_columns)
        findings = [
            explained(asked, turn.answer, rule, leniency)
            if turn.answer is not None and turn.verdicts
            else None
            for asked, turn in zip(task.turns(), episode.each_turn(), strict=True)
        ]
        return _note(task, findings, [turn.is_correct(rule) for turn in episode.each_turn()])

    noted = []
    for given in runs:
        options, run, notes = given.run.config.options, RunRecord(given.run.config, {}), {}
        for episode in given.run.in_order():
            note = note_on(episode, options)
            run.add(_with_misses(episode, note.findings) if any(note.findings) else episode)
            notes[episode.task_id, episode.sample] = note
            on_episode()
        noted.append(NotedRun(run, given.name, notes))
    if unknown and len(unknown) == sum(len(given.notes) for given in noted):
        raise UsageError(f"The data holds none of the run's tasks. {unknown[0]}")
    return noted


def _note(task: Task, findings: Sequence[Findings | None], verdicts: Sequence[bool]) -> GoldNote:
    """Keep the findings that bear a wrong verdict out, and warn of any that contradict one."""
    kept, caution = [], None
    for found, was_correct in zip(findings, verdicts, strict=True):
        # A broken gold gives findings that are not correct and show no rows.
        if found and not (found.correct if was_correct else found.sections):
            caution = f"The task or its grading has changed since the run. Now: {found.verdict}"
        kept.append(found if found and found.sections and not was_correct else None)
    return GoldNote(task.turns(), tuple(kept), caution)


def _with_misses(episode: EpisodeRecord, findings: Sequence[Findings | None]) -> EpisodeRecord:
    def filled(record: Record, found: Findings | None) -> Record:
        return record.model_copy(update={"miss": record.miss or found.miss}) if found else record

    if not episode.turns:
        return filled(episode, findings[0])
    return episode.model_copy(update={"turns": tuple(map(filled, episode.turns, findings))})
