"""The reward of an exam, here or on a server, for a trainer that has its own prompt and loop."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from sql_env.agents.targets import RemoteTarget, target_for
from sql_env.errors import UsageError, validated
from sql_env.grades import Grade
from sql_env.options import ScoreOptions
from sql_env.server.episode.resources import Paths
from sql_env.server.scoring import Item, LocalItem, blaming, renumbering

MAX_BATCH_ITEMS = 100_000
_OPTION_NAMES = tuple(ScoreOptions.model_fields)


class Scorer:
    """Grades replies with no episode. Threads may share one, and it can be pickled or forked.

    A model's mistake is a `Grade` with `error`. A caller's raises UsageError, and a database that
    cannot be read raises DataError: neither is ever scored as 0.

    Args:
        data: Spider or BIRD folders, or task files. By default `SQL_ENV_DATA`.
        url: A server that grades in this process's place.
        api_key: That server's `SQL_ENV_API_KEY`, if it has one.
        timeout_s: How long to wait for one of its replies.
        retry_timeout_s: How long to keep trying it, once it has gone.
        **options: `engine`, `now`, `verifier`, `reward`, `decimals` and `allow_extra_columns`,
            as for reset; and `thinking`, if the prompt opens a `<think>` block that the reply
            must close.
    """

    def __init__(
        self,
        data: Paths | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
        timeout_s: float = 600.0,
        retry_timeout_s: float = 60.0,
        **options: Any,
    ) -> None:
        self.options = validated(ScoreOptions, options)
        self._is_remote = url is not None
        self.target = target_for(url, api_key, data)
        if isinstance(self.target, RemoteTarget):
            self.target = replace(self.target, timeout_s=timeout_s, retry_timeout_s=retry_timeout_s)
        self.target.check()

    def score(
        self,
        reply: str,
        task_id: str | int | None = None,
        *,
        db: str | os.PathLike[str] | None = None,
        gold: str | None = None,
        **fields: Any,
    ) -> Grade:
        """Grade bare SQL or a whole reply, on a served task or on a database and its gold.

        Beside `gold`, the fields are `db_id` and `split` for a served database, `question`,
        `evidence`, `alternatives`, `ordered`, `condition_cols`, `kind` and `faulty_query`; or
        `db_sql` in place of `db`. Beside a dialogue's `task_id` goes `turn`.
        Any options among them replace the scorer's.
        """
        options = {name: fields.pop(name) for name in _OPTION_NAMES if name in fields}
        item = {"reply": reply, "task_id": task_id, "db": db, "gold": gold, **fields}
        with renumbering([None]):
            [grade] = self.score_many([item], **options)
        return grade

    def score_many(self, items: Iterable[Mapping[str, Any]], **options: Any) -> list[Grade]:
        """Grade items, each a mapping of `score`'s arguments. `options` replace the scorer's."""
        if isinstance(items, (str, Mapping)):
            raise UsageError("score_many takes a list of items. For one, call score")
        given: Sequence[object] = list(islice(items, MAX_BATCH_ITEMS + 1))
        if len(given) > MAX_BATCH_ITEMS:
            raise UsageError(f"A batch may have at most {MAX_BATCH_ITEMS:,} items")
        chosen = self.options
        if options:
            chosen = validated(ScoreOptions, dict(chosen) | options)
        checked = []
        for position, item in enumerate(given):
            with blaming(position):
                checked.append(self._checked(item))
        return self.target.score(checked, chosen)

    def _checked(self, item: object) -> Item:
        if not isinstance(item, Mapping):
            raise UsageError(f"An item is a mapping with a reply, not {type(item).__name__}")
        # A dataset's cells often arrive as NumPy values.
        fields = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in item.items()}
        if self._is_remote and fields.pop("db", None) is not None:
            raise UsageError("A server opens no file for a client: name its database by db_id")
        if self._is_remote and fields.pop("db_sql", None) is not None:
            raise UsageError(
                "A server makes no database for a client: serve the tasks, and name them"
            )
        return validated(Item if self._is_remote else LocalItem, fields)
