"""`Scorer` as a reward function for TRL and for verl. See docs/training.md."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from sql_env.agents.runs.records import EpisodeRecord, Problem, Step
from sql_env.agents.scorer import Scorer
from sql_env.agents.targets import LocalTarget
from sql_env.errors import DataError, UsageError
from sql_env.grades import Grade
from sql_env.integrations.settings import exported_options, fit_task_id, is_unchecked, run_to_record
from sql_env.integrations.trl_log import is_evaluating, log_batch, step_of, trainer_of
from sql_env.options import EpisodeOptions, ScoreOptions
from sql_env.server.actions.reading import final_turn
from sql_env.server.actions.sql_text import starts_sql
from sql_env.server.engines.registry import dialect_called
from sql_env.server.files import without_surrogates
from sql_env.server.scoring import blaming, renumbering
from sql_env.server.tasks.fields import PUBLISHED_FIELDS, Fields, Source, TaskRecord, field_named
from sql_env.server.tasks.records import Record
from sql_env.vocabulary import EngineName, Message

__all__ = ["SQLReward", "compute_score"]

_GOLD_COLUMNS = ("gold", "query", "SQL", "sql", "gold_sql", "gt_sql")
_BESIDE_A_GOLD = ("question", "evidence", "alternatives", "ordered", "faulty_query", "now")
# These columns are read as a task file's fields are. SkyRL's hold a prompt, and no more of a task.
_AS_IN_A_FILE = {
    *("decimals", "allow_extra_columns", "condition_cols", "engine", "db_sql"),
    *(PUBLISHED_FIELDS - {"prompt", "data", "reward_spec", "reward_model"}),
}
_ROWS = Source(Path("The data set"))

Row = Mapping[str, Any]


class _Graded(NamedTuple):
    """A data set's row, the item and options that were read from it, and the item's grade."""

    row: Row
    item: Row
    options: Row
    grade: Grade


class SQLReward:
    """A reward function for TRL's `reward_funcs`. It takes the arguments of `Scorer`.

    The dataset needs a `task_id` column, or else `gold` with `db` or `db_id`. A reply answers
    one question, so a dialogue's row also needs its `turn`. An exported row whose task turns out
    to be unfit gets None, which TRL takes for no reward. `record` names a run file, to which
    each graded reply is appended.
    """

    def __init__(
        self, data: Any = None, *, record: str | os.PathLike[str] | None = None, **arguments: Any
    ) -> None:
        self._scorer = Scorer(data, **arguments)
        self.__name__ = type(self).__name__  # TRL names its logs for this.
        self._arguments = arguments
        self._run = run_to_record(record)

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        graded = self._graded(completions, columns)
        if self._run or "log_metric" in columns:
            episodes = [each and _episode(self._scorer, each) for each in graded]
            log_batch(episodes, columns | {"completions": completions})
            if self._run and not is_evaluating(trainer := trainer_of(columns)):
                self._run.append(list(filter(None, episodes)), step_of(trainer))
        return [each.grade.reward if each else None for each in graded]

    def grades(self, completions: Sequence[Any], **columns: Any) -> list[Grade | None]:
        """Give each reply's whole grade, with `correct` and `miss`, for a reward of your own."""
        return [each.grade if each else None for each in self._graded(completions, columns)]

    def _graded(self, completions: Sequence[Any], columns: Row) -> list[_Graded | None]:
        lists = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
        rows, items = [], []
        alike = defaultdict(list)
        for position, completion in enumerate(completions):
            rows.append(row := {name: cells[position] for name, cells in lists.items()})
            with blaming(position):
                task, options = _read_row(row, self._arguments)
                items.append({"reply": _reply_in(completion), **task})
                engine = (self._arguments | options).get("engine")
                if _is_fit(self._scorer, items[-1], row.get("extra_info"), engine):
                    alike[tuple(options.items())].append(position)

        graded: dict[int, _Graded] = {}
        for pairs, positions in alike.items():
            with renumbering(positions):
                grades = self._scorer.score_many([items[n] for n in positions], **dict(pairs))
            for n, grade in zip(positions, grades, strict=True):
                graded[n] = _Graded(rows[n], items[n], dict(pairs), grade)
        return [graded.get(position) for position in range(len(items))]


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str | Row,
    extra_info: Row | None = None,
    *,
    reward_router_address: object = None,
    reward_model_tokenizer: object = None,
    record: str | None = None,
    **arguments: Any,
) -> dict[str, Any]:
    """verl's custom reward function. Its `reward_kwargs` are `record` and those of `Scorer`.

    `ground_truth` is a task's id, or else a gold whose `db` or `db_id` is in `extra_info`, or a
    mapping with the columns that `SQLReward` reads.
    """
    row = {**(extra_info or {}), **_truth_in(ground_truth), "extra_info": extra_info}
    task, options = _read_row(row, arguments)
    if isinstance(data := arguments.get("data"), Sequence) and not isinstance(data, str):
        arguments["data"] = tuple(data)  # Hydra gives a list of its own kind.
    arguments |= options
    scorer = _scorer(**arguments)
    if not _is_fit(scorer, task, extra_info, arguments.get("engine")):
        # verl needs a number. A group whose replies all get the same one teaches nothing.
        names = EpisodeRecord(task_id="", verdicts={"robust": False}).metrics(accuracy="acc")
        return {"score": 0.0, **dict.fromkeys(names, 0.0), "pred": "", "passed_over": 1.0}
    grade = scorer.score(solution_str, **task)
    episode = _episode(scorer, _Graded(row, {"reply": solution_str, **task}, {}, grade))
    if run := run_to_record(record):
        run.append([episode])
    # verl takes a majority vote over `pred` when it validates, and wants the same keys in each row.
    scores = {"score": grade.reward, **episode.metrics("acc"), "pred": grade.result_key or ""}
    return scores | {"passed_over": 0.0} if is_unchecked(extra_info) else scores


_scorer = lru_cache(maxsize=16)(Scorer)


def _episode(scorer: Scorer, graded: _Graded) -> EpisodeRecord:
    """Record a reply as an exam of one step. Nothing of the row's gold is kept."""
    row, item, own_options, grade = graded
    given = {**dict(scorer.options), **own_options, "style": "single_turn", "max_steps": 1}
    given["now"] = given["now"] or item.get("now") or None
    options = EpisodeOptions(**{name: given[name] for name in given.keys() - {"thinking"}})
    reply = item["reply"] if isinstance(item["reply"], str) else final_turn(item["reply"]) or ""
    reply = without_surrogates(reply)
    error = Problem(**grade.error.model_dump()) if grade.error else None
    prompt = _messages_in(row.get("prompts"))
    return EpisodeRecord(
        **_task_fields(scorer, row, item, prompt),
        verdicts={options.verifier: grade.correct},
        score=grade.reward,
        stop_reason="answered",
        prompt=prompt,
        steps=(Step(reply=reply, response="", reward=grade.reward, error=error),),
        answer=grade.sql,
        answer_error=error if grade.sql else None,
        miss=grade.miss,
        options=options,
    )


def _task_fields(scorer: Scorer, row: Row, item: Row, prompt: Sequence[Message]) -> dict[str, Any]:
    """Name and describe a row's task. One that has no id is named for what it asks."""
    fields = {name: str(row.get(name) or "") for name in ("question", "difficulty")}
    if (name := item.get("task_id")) is None:
        asked = repr((item.get("db") or item.get("db_id"), fields["question"], prompt))
        return fields | {"task_id": f"rows/{hashlib.sha256(asked.encode()).hexdigest()[:12]}"}
    if not isinstance(scorer.target, LocalTarget):
        return fields | {"task_id": str(name)}
    task = scorer.target.task(name)
    if task.kind == "dialogue":  # A reply answers one turn, which is not the whole task.
        turn = int(item.get("turn") or 0)
        return {"task_id": f"{task.id}#{turn}", "question": task.turns()[turn].question}
    copied = ("question", "difficulty", "kind", "faulty_query")
    return {"task_id": task.id, **{name: getattr(task, name) for name in copied}}


def _messages_in(prompt: Any) -> tuple[Message, ...]:
    """Read the text of a trainer's prompt, which is a conversation or a string."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or ()
    return tuple(Message(role=each["role"], content=_text_in(each.get("content"))) for each in chat)


def _text_in(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"text": content}]
    return without_surrogates("".join(part.get("text") or "" for part in parts))


def _is_fit(scorer: Scorer, task: Row, extra_info: object, engine: EngineName | None) -> bool:
    """Check the task of a row whose export did not. Its reply is written, so no other will do."""
    task_id = task.get("task_id")
    return task_id is None or fit_task_id(scorer.target, task_id, extra_info, engine) == task_id


def _truth_in(ground_truth: Any) -> Row:
    """Read verl's `ground_truth` as a row's columns."""
    if isinstance(ground_truth, str) and ground_truth.lstrip().startswith("{"):
        with suppress(ValueError):  # A mapping is often stored as JSON.
            ground_truth = json.loads(ground_truth)
    if isinstance(ground_truth, Mapping):
        gold = next(filter(None, map(ground_truth.get, _GOLD_COLUMNS)), None)
        if gold or ground_truth.get("task_id") is not None:
            return {"task_id": None, **ground_truth, "gold": gold}
    elif isinstance(ground_truth, str) and starts_sql(ground_truth):
        return {"task_id": None, "gold": ground_truth}
    elif isinstance(ground_truth, str | Integral):
        return {"task_id": ground_truth}
    raise UsageError("ground_truth must be a task's id, a gold, or a mapping with either")


def _read_row(row: Row, given: Row) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a row's item, less the reply, and the options that it adds to those `given`."""
    gold = next((row[name] for name in _GOLD_COLUMNS if row.get(name)), None)
    database = next((name for name in ("db", "db_id") if row.get(name)), None)
    cells = {name: cell for name, cell in row.items() if field_named(name) in _AS_IN_A_FILE}
    named = {"query": gold, "db": database and row[database]}
    cells |= {name: str(value) for name, value in named.items() if value}
    values = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells.values()]
    try:
        fields = Fields(_ROWS, Record(0, tuple(cells), values))
        record = fields.validate(TaskRecord)
    except DataError as error:
        raise UsageError(str(error)) from None
    options = _options_in(row.get("extra_info"), without=set(given))
    options |= _allowances(record, {**given, **options})
    if row.get("task_id") is not None:
        for name in ("ordered", "alternatives", "condition_cols", "engine"):
            if row.get(name) is not None:
                _ROWS.warn(f"ignored {name!r} beside a task_id, since that task has its own")
        return {name: row.get(name) for name in ("task_id", "turn", "now")}, options
    if cause := fields.skip_cause():
        raise UsageError(f"This row cannot be graded, because {cause}")
    if not (record.query and (record.db or record.db_sql)):
        raise UsageError("A row needs a task_id, or else a gold and its db or db_id")
    if engine := record.engine or (fields.dialect and dialect_called(fields.dialect)):
        if (given.get("engine") or engine) != engine:
            raise UsageError(f"This row's gold is for {engine}, but engine is {given['engine']}")
        options["engine"] = engine

    item: dict[str, Any] = {"db_id": record.db} if record.db else {"db_sql": record.db_sql}
    item = {database: row[database]} if database else item
    for name in _BESIDE_A_GOLD:
        item[name] = getattr(record, name) if row.get(name) is None else row[name]
    # Only a write needs its kind, and a data set may mean something else by that column.
    kind = "write" if "write" in (row.get("kind"), record.kind) else None
    gold = record.query if isinstance(gold, str | None) else gold
    item |= {"gold": gold, "kind": kind, "condition_cols": record.condition_cols}
    return item, options


def _allowances(record: TaskRecord, options: Row) -> dict[str, Any]:
    """Add what a row allows to what the options do, as for a task of a file."""
    allowed: dict[str, Any] = {"allow_extra_columns": True} if record.allow_extra_columns else {}
    if record.decimals is not None:
        given = options.get("decimals")
        allowed["decimals"] = record.decimals if given is None else min(record.decimals, given)
    return allowed


def _options_in(extra_info: object, without: set[str]) -> dict[str, Any]:
    """Pick the reset options of an exported row that bear on a grade."""
    options = exported_options(extra_info)
    if options.get("format_penalty"):
        raise UsageError("A scorer reads any style, so it cannot apply the row's format_penalty")
    names = [name for name in ScoreOptions.model_fields if name not in without]
    return {name: options[name] for name in names if name in options}


def _reply_in(completion: Any) -> Any:
    return (final_turn(completion) or "") if isinstance(completion, list) else completion
