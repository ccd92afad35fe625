"""`Scorer` as a reward function for TRL and for verl. See docs/scoring.md."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sql_env.agents.scorer import Scorer
from sql_env.errors import UsageError
from sql_env.integrations.settings import exported_options, fit_task_id, is_unchecked
from sql_env.options import ScoreOptions
from sql_env.server.actions.reading import final_turn
from sql_env.server.actions.sql_text import starts_sql
from sql_env.server.scoring import blaming, renumbering
from sql_env.vocabulary import EngineName

__all__ = ["SQLReward", "compute_score"]

_GOLD_COLUMNS = ("gold", "query", "SQL")  # ours, Spider's and BIRD's
_BESIDE_A_GOLD = ("question", "evidence", "alternatives", "ordered", "faulty_query", "now")

Row = Mapping[str, Any]


class SQLReward:
    """A reward function for TRL's `reward_funcs`. It takes the arguments of `Scorer`.

    The dataset needs a `task_id` column, or else `gold` with `db` or `db_id`. A reply answers
    one question, so a dialogue's row also needs its `turn`. An exported row whose task turns out
    to be unfit gets None, which TRL takes for no reward.
    """

    def __init__(self, data: Any = None, **arguments: Any) -> None:
        self._scorer = Scorer(data, **arguments)
        self.__name__ = type(self).__name__  # TRL names its logs for this.
        self._arguments = arguments

    def __call__(self, completions: Sequence[Any], **columns: Any) -> list[float | None]:
        lists = {name: cells for name, cells in columns.items() if isinstance(cells, list)}
        items = []
        alike = defaultdict(list)
        for position, completion in enumerate(completions):
            row = {name: cells[position] for name, cells in lists.items()}
            with blaming(position):
                items.append({"reply": _reply_in(completion), **_task_in(row)})
                options = _options_in(row.get("extra_info"), without=set(self._arguments))
                engine = (self._arguments | options).get("engine")
                if _is_fit(self._scorer, items[-1], row.get("extra_info"), engine):
                    alike[tuple(options.items())].append(position)

        rewards: dict[int, float] = {}
        for pairs, positions in alike.items():
            with renumbering(positions):
                grades = self._scorer.score_many([items[n] for n in positions], **dict(pairs))
            rewards |= {n: grade.reward for n, grade in zip(positions, grades, strict=True)}
        return [rewards.get(position) for position in range(len(items))]


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: Row | None = None,
    *,
    reward_router_address: object = None,
    reward_model_tokenizer: object = None,
    **arguments: Any,
) -> dict[str, Any]:
    """verl's custom reward function. Its `reward_kwargs` are the arguments of `Scorer`.

    `ground_truth` is a task's id, or else a gold whose `db` or `db_id` is in `extra_info`.
    """
    is_gold = isinstance(ground_truth, str) and starts_sql(ground_truth)
    truth = {"task_id": None, "gold": ground_truth} if is_gold else {"task_id": ground_truth}
    task = _task_in({**(extra_info or {}), **truth})
    if isinstance(data := arguments.get("data"), Sequence) and not isinstance(data, str):
        arguments["data"] = tuple(data)  # Hydra gives a list of its own kind.
    arguments |= _options_in(extra_info, without=set(arguments))
    scorer = _scorer(**arguments)
    if not _is_fit(scorer, task, extra_info, arguments.get("engine")):
        # verl needs a number. A group whose replies all get the same one teaches nothing.
        return {"score": 0.0, "acc": 0.0, "pred": "", "passed_over": 1.0}
    grade = scorer.score(solution_str, **task)
    # verl takes a majority vote over `pred` when it validates, and wants the same keys in each row.
    scores = {"score": grade.reward, "acc": float(grade.correct), "pred": grade.result_key or ""}
    return scores | {"passed_over": 0.0} if is_unchecked(extra_info) else scores


_scorer = lru_cache(maxsize=16)(Scorer)


def _is_fit(scorer: Scorer, task: Row, extra_info: object, engine: EngineName | None) -> bool:
    """Check the task of a row whose export did not. Its reply is written, so no other will do."""
    task_id = task.get("task_id")
    return task_id is None or fit_task_id(scorer.target, task_id, extra_info, engine) == task_id


def _task_in(row: Row) -> dict[str, Any]:
    if row.get("task_id") is not None:
        return {"task_id": row["task_id"], "turn": row.get("turn")}
    gold = next((row[name] for name in _GOLD_COLUMNS if row.get(name)), None)
    database = next((name for name in ("db", "db_id") if row.get(name)), None)
    if gold is None or database is None:
        raise UsageError("A row needs a task_id, or else a gold and its db or db_id")
    # Only a write needs its kind, and a data set may mean something else by that column.
    kind = "write" if row.get("kind") == "write" else None
    beside = {name: row.get(name) for name in (database, *_BESIDE_A_GOLD)}
    return {"gold": gold, "kind": kind, **beside}


def _options_in(extra_info: object, without: set[str]) -> dict[str, Any]:
    """Pick the reset options of an exported row that bear on a grade."""
    options = exported_options(extra_info)
    if options.get("format_penalty"):
        raise UsageError("A scorer reads any style, so it cannot apply the row's format_penalty")
    names = [name for name in ScoreOptions.model_fields if name not in without]
    return {name: options[name] for name in names if name in options}


def _reply_in(completion: Any) -> Any:
    return (final_turn(completion) or "") if isinstance(completion, list) else completion
