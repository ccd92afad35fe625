"""A run, or two compared, as one HTML page that needs nothing else: no network, no other file."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from importlib.resources import files
from itertools import zip_longest
from typing import Any

import jinja2

from sql_env.agents.evaluation import course
from sql_env.agents.evaluation.comparison import Comparison, p_text
from sql_env.agents.evaluation.text_report import (
    REASONS,
    cautions,
    coverage_cautions,
    points,
    reason_text,
    sampled,
    setting_text,
)
from sql_env.agents.runs.records import EpisodeRecord, TurnRecord
from sql_env.agents.runs.run_file import RunRecord, natural_order
from sql_env.errors import DataError, NotFoundError, UsageError
from sql_env.options import EpisodeOptions
from sql_env.server.episode.resources import Resources
from sql_env.server.explanation import Findings, explain
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import DIFFICULTIES, Miss, Rule

OPENING = "<!doctype html><!-- sql-env report -->"
"""How a report starts, so that a new one can tell that it replaces nothing else."""

_PAGE = files("sql_env.agents.evaluation") / "page"
_SCRIPTS = ("episode.js", "browse.js")
_COLUMNS = 10
_NOT_COUNTED: Mapping[Rule, tuple[Miss, ...]] = {
    "robust": ("column_order",),
    "spider": ("hidden_data", "column_order"),
    "bird": ("hidden_data", "order", "duplicates"),
}


@dataclass(frozen=True, slots=True)
class GoldNote:
    """An episode's golds. `caution` says where today's data or grader disagrees with the run."""

    turns: tuple[Task, ...] = ()
    """The task's turns, with their golds."""
    findings: tuple[Findings | None, ...] = ()
    """The explanation of each turn's answer, if that is wrong."""
    caution: str | None = None


@dataclass(frozen=True, slots=True)
class NotedRun:
    """A run, with a note on each episode if the tasks were at hand."""

    run: RunRecord
    name: str = ""
    notes: dict[tuple[str, int], GoldNote] = field(default_factory=dict)


def report_html(runs: Sequence[NotedRun], comparison: Comparison | None = None) -> str:
    """Render the page of one run, or of two with their comparison."""
    jinja = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters["percent"] = lambda share: f"{100 * share:.1f}"
    jinja.filters["grouped"] = "{:,}".format
    for function in (cautions, coverage_cautions, p_text, points, sampled, setting_text):
        jinja.filters[function.__name__] = function
    jinja.filters["step_columns"] = _step_columns
    jinja.globals["reasons"] = REASONS

    rule, script = runs[0].run.config.options.verifier, "\n".join(map(_read, _SCRIPTS))
    levels = {episode.difficulty for noted in runs for episode in noted.run.episodes.values()}
    sides = [
        {
            "name": noted.name,
            "title": noted.run.title,
            "config": noted.run.config,
            "summary": noted.run.summary(rule),
            "course": course.course_of(noted.run),
            "shown": len(course.shown(noted.run).episodes),
            "tallies": tallies(noted.run.episodes.values(), rule),
        }
        for noted in runs
    ]
    return OPENING + jinja.get_template("comparison.html" if comparison else "run.html").render(
        runs=sides,
        rule=rule,
        comparison=comparison,
        levels=[level for level in DIFFICULTIES if level in levels],
        has_gold=any(note.turns for noted in runs for note in noted.notes.values()),
        data=_page_json(runs, rule, comparison),
        style=_read("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read(name: str) -> str:
    return (_PAGE / name).read_text("utf-8")


def _step_columns(steps: Mapping[int, int], max_steps: int) -> dict[str, int]:
    """Count episodes by their number of steps, in ranges wide enough for all to fit a phone."""
    most = max(*steps, min(max_steps, _COLUMNS))
    width = -(-most // _COLUMNS)
    counts: Counter[int] = Counter()
    for taken, count in steps.items():
        counts[-(-taken // width)] += count
    columns = {"0": counts[0]} if counts[0] else {}
    for n in range(1, -(-most // width) + 1):
        columns[str(n) if width == 1 else f"{(n - 1) * width + 1}\u2013{n * width}"] = counts[n]
    return columns


def judged_by(run: RunRecord, rule: Rule) -> RunRecord:
    """Keep only the reasons that this rule counts. Another rule or release may have given them."""

    def miss_of(turn: TurnRecord) -> Miss | None:
        verdicts = turn.verdicts or {}
        if rule == "bird" and verdicts.get("spider") and not verdicts.get("bird"):
            return "column_order"  # That is all that the one counts and the other does not.
        return None if turn.miss in _NOT_COUNTED[rule] else turn.miss

    episodes = {k: _with_misses(e, map(miss_of, e.each_turn())) for k, e in run.episodes.items()}
    return replace(run, episodes=episodes)


def with_gold(
    runs: Sequence[NotedRun], resources: Resources, on_episode: Callable[[], None]
) -> list[NotedRun]:
    """Add golds and explanations, and the `miss` that goes with each. No verdict changes."""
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
        grading = options.model_copy(update={"verifier": rule})
        findings = [
            explained(asked, turn.answer, grading)
            if turn.answer is not None and turn.verdicts
            else None
            for asked, turn in zip(task.turns(), episode.each_turn(), strict=True)
        ]
        return _note(task, findings, [turn.is_correct(rule) for turn in episode.each_turn()])

    noted = []
    for given in runs:
        run, notes = RunRecord(given.run.config, dict(given.run.episodes)), {}
        for episode in course.shown(given.run).in_order():
            note = note_on(episode, run.options_of(episode))
            turns = zip_longest(episode.each_turn(), note.findings)
            run.add(_with_misses(episode, [(found or turn).miss for turn, found in turns]))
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


def _with_misses(episode: EpisodeRecord, misses: Iterable[Miss | None]) -> EpisodeRecord:
    if not episode.turns:
        return episode.model_copy(update={"miss": next(iter(misses))})
    turns = (t.model_copy(update={"miss": m}) for t, m in zip(episode.turns, misses, strict=True))
    return episode.model_copy(update={"turns": tuple(turns)})


def _tags_of(episode: EpisodeRecord, rule: Rule) -> list[str]:
    """Tag an episode. The page both counts and filters by tags, so the two always agree."""
    if episode.failure:
        return ["outcome:failed", f"failure:{episode.failure.kind}"]
    reason = episode.reason(rule)
    tags = ["outcome:wrong", f"why:{reason}"] if reason else ["outcome:correct"]
    for number in range(len(episode.each_turn())):
        tags += _tags_of_turn(episode, number, rule)
    return [*dict.fromkeys(tags), f"ending:{episode.ending}"]


def _tags_of_turn(episode: EpisodeRecord, number: int, rule: Rule) -> list[str]:
    """Tag a turn. One that was never asked has no fault of its own."""
    turn = episode.each_turn()[number]
    reason = turn.question and turn.reason(rule)
    mistakes = sorted({s.error.kind for s in episode.steps if s.error and s.turn == number})
    return [
        *([f"why:{reason}"] if reason else []),
        *(["outcome:disputed"] if len(set((turn.verdicts or {}).values())) > 1 else []),
        *(["outcome:mistake"] if mistakes else []),
        *(f"mistake:{kind}" for kind in mistakes),
    ]


def tallies(episodes: Iterable[EpisodeRecord], rule: Rule) -> dict[str, dict[str, int]]:
    """Count the episodes with each tag, by the tag's group, the commonest first."""
    groups: dict[str, dict[str, int]] = {g: {} for g in ("why", "ending", "mistake", "failure")}
    for tag, count in Counter(t for e in episodes for t in _tags_of(e, rule)).most_common():
        group, _, name = tag.partition(":")
        groups.setdefault(group, {})[name] = count
    return groups


class _Texts(dict[str, int]):
    """Prompts and responses repeat from episode to episode, so each is stored once, by number."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _page_json(runs: Sequence[NotedRun], rule: Rule, comparison: Comparison | None) -> str:
    """Write the tasks and episodes as the JSON that the page's script reads."""
    texts, tasks = _Texts(), dict[str, dict[str, Any]]()
    for side, noted in enumerate(runs):
        for episode in course.shown(noted.run).in_order():
            blank = {"id": episode.task_id, "difficulty": "", "question": "", "episodes": []}
            task = tasks.setdefault(episode.task_id, blank)
            task["difficulty"] = task["difficulty"] or episode.difficulty
            task["question"] = task["question"] or episode.question
            note = noted.notes.get((episode.task_id, episode.sample), GoldNote())
            if episode.kind != "question":
                task["kind"] = episode.kind
            if note.turns:
                task["golds"] = [[turn.gold, *turn.alternatives] for turn in note.turns]
            shown = _episode(episode, note, rule, noted.run.config.options, texts) | {"run": side}
            if episode.question not in ("", task["question"]):
                shown["question"] = episode.question
            task["episodes"].append(shown)
    if comparison:
        for task_id, task in tasks.items():
            task["change"] = _change(comparison.shares.get(task_id))
    data = {
        "rule": rule,
        "runs": [
            {"name": n.name, "samples": n.run.config.samples, "rule": n.run.config.options.verifier}
            for n in runs
        ],
        "titles": {key: reason.title for key, reason in REASONS.items()},
        "tasks": [tasks[task_id] for task_id in sorted(tasks, key=natural_order)],
        "texts": list(texts),
    }
    # With no "<" in it, no text can close the script element that holds it.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _episode(
    episode: EpisodeRecord, note: GoldNote, rule: Rule, options: EpisodeOptions, texts: _Texts
) -> dict[str, Any]:
    as_stored = {"sample", "verdicts", "failure", "score", "answer", "usage"}
    shown = episode.model_dump(include=as_stored, exclude_none=True)
    shown |= {
        "tags": _tags_of(episode, rule),
        "reason": episode.reason(rule),
        "ending": episode.ending,
        "turns": [
            _turn(episode, number, rule, options, texts) | _findings(found, texts)
            for number, found in zip_longest(range(len(episode.each_turn())), note.findings)
        ],
        "prompt": [[message["role"], texts[message["content"]]] for message in episode.prompt],
        "steps": [
            [texts[step.reply], texts[step.response], step.reward, bool(step.error), step.turn]
            for step in episode.steps
        ],
        "cautions": [note.caution] if note.caution else [],
    }
    if episode.prompt_cut:
        shown["cautions"].append("The endpoint may have cut the prompt: it counted too few tokens.")
    if episode.faulty_query:
        shown["faulty"] = [texts[episode.faulty_query], texts[episode.faulty_result or ""]]
    return shown


def _turn(
    episode: EpisodeRecord, number: int, rule: Rule, options: EpisodeOptions, texts: _Texts
) -> dict[str, Any]:
    turn = episode.each_turn()[number]
    shown = turn.model_dump(include={"verdicts", "answer", "answer_error"}, exclude_none=True)
    shown["question"] = texts[turn.question]
    if episode.turns:
        shown["tags"] = _tags_of_turn(episode, number, rule)
    if reason := turn.reason(rule):
        shown |= {"reason": reason, "why": texts[_why(episode, number, reason, options)]}
    return shown


def _why(episode: EpisodeRecord, number: int, reason: str, options: EpisodeOptions) -> str:
    """Explain a wrong turn, and say if it ran out of steps or was never reached."""
    text, max_steps = reason_text(reason, episode.kind), options.max_steps
    if episode.turns and not episode.turns[number].question:
        return "The episode ended before this question was asked."
    if sum(step.turn == number for step in episode.steps) < max_steps:
        return text
    used = f"This {'turn' if episode.turns else 'episode'} used "
    used += "its one step" if max_steps == 1 else f"all {max_steps} of its steps"
    if reason == "no_answer":
        return f"{used} and gave no answer."
    return f"{text} {used}." if options.mode == "practice" else text


def _findings(found: Findings | None, texts: _Texts) -> dict[str, Any]:
    if found is None:
        return {}
    return {
        "finding": found.verdict,
        "meant": found.meant,
        "differences": [asdict(each) for each in found.differences],
        "sections": [[title, texts[text]] for title, text in found.sections],
    } | ({"advice": texts[found.advice]} if found.advice else {})


def _change(shares: tuple[float, float] | None) -> str:
    if shares is None:
        return "not compared"
    a, b = shares
    return "gained" if b > a else "lost" if b < a else "unchanged"
