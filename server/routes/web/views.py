"""What the page shows beyond an observation. It plays through `/reset` and `/step`, like curl."""

import asyncio
from collections.abc import Callable
from itertools import groupby
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from sql_env.errors import NotFoundError, UsageError
from sql_env.models import RewardBreakdown, SQLObservation
from sql_env.server import blocking
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.schema import Table
from sql_env.server.episode.checks import Check, checks_of
from sql_env.server.episode.observe import observation_of
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import Episode, loss_mask_of, tokens_of
from sql_env.server.grading.explanations import Explanation, explanation_of
from sql_env.server.host.store import EpisodeStore
from sql_env.vocabulary import Miss, Mode, TaskKind

Baseline = Callable[[SQLObservation], str]
"""A policy's next reply. It is given what any agent is, and never the task."""

_MAX_TOKENS = 250_000  # each is decoded on its own, and becomes a string in the reply

_EpisodeId = Annotated[str, Query(max_length=255)]
_Part = Annotated[float, Query(ge=0, le=1)]


class Setup(BaseModel):
    """What the page needs to know of the server before it plays."""

    splits: dict[str, int]
    split: str
    mode: Mode
    tokenizer: str
    has_baseline: bool


class ColumnView(BaseModel):
    """A column in the schema panel. `sql_name` is quoted where a query needs that."""

    name: str
    sql_name: str
    type: str
    primary: bool
    references: str | None


class TableView(BaseModel):
    """A table in the schema panel."""

    name: str
    sql_name: str
    row_count: int | None
    columns: list[ColumnView]


class TokenSpan(BaseModel):
    """Neighbouring tokens with the same loss mask, each as its text."""

    trainable: bool
    pieces: list[str]


class BaselineReply(BaseModel):
    """What the baseline policy would say next."""

    reply: str


class Review(BaseModel):
    """What the page says of a graded query."""

    checks: list[Check]
    explanation: Explanation | None


def view_routes(resources: Resources, store: EpisodeStore, baseline: Baseline | None) -> APIRouter:
    router = APIRouter(prefix="/web", include_in_schema=False)
    catalogue = resources.catalogue

    def short_episode(episode_id: str) -> Episode:
        """An episode that is short enough to be read from end to end."""
        episode: Episode = store.get(episode_id).episode
        if episode.token_count > _MAX_TOKENS:
            raise UsageError(f"The page shows no transcript of over {_MAX_TOKENS:,} tokens")
        return episode

    @router.get("/setup")
    async def setup() -> Setup:
        return Setup(
            splits={name: len(tasks) for name, tasks in catalogue.splits.items() if tasks},
            split=catalogue.default_splits[0],
            mode=resources.settings.mode,
            # A tokenizer that was loaded from a folder is named by its path.
            tokenizer=resources.chat.name.rstrip("/").rpartition("/")[2],
            has_baseline=baseline is not None,
        )

    @router.get("/tables")
    async def tables(episode_id: _EpisodeId) -> list[TableView]:
        episode: Episode = store.get(episode_id).episode
        database = (await blocking.call(lambda: resources.task_of(episode))).database
        opened = await blocking.call(lambda: resources.prepared.open(database))
        named_only = episode.options.schema == "tables"
        return [_table_view(table, database.engine, named_only) for table in opened.tables.values()]

    @router.get("/transcript")
    async def transcript(episode_id: _EpisodeId) -> list[TokenSpan]:
        segments = short_episode(episode_id).segments
        pieces = await asyncio.to_thread(resources.chat.pieces, tokens_of(segments))
        masked = zip(loss_mask_of(segments), pieces, strict=True)
        return [
            TokenSpan(trainable=bool(mask), pieces=[piece for _, piece in run])
            for mask, run in groupby(masked, key=lambda pair: pair[0])
        ]

    @router.get("/review")
    async def review(
        column_score: _Part,
        row_score: _Part,
        value_score: _Part,
        total_reward: _Part,
        miss: Miss | None = None,
        kind: TaskKind = "question",
        is_repair: bool = False,
    ) -> Review:
        score = RewardBreakdown(
            column_score=column_score,
            row_score=row_score,
            value_score=value_score,
            total_reward=total_reward,
        )
        checks = checks_of(score, miss, kind, is_repair)
        return Review(checks=checks, explanation=miss and explanation_of(miss, kind))

    @router.get("/baseline")
    async def baseline_move(episode_id: _EpisodeId) -> BaselineReply:
        if baseline is None:
            raise NotFoundError("This server has no baseline")
        episode = short_episode(episode_id)
        if episode.stop_reason:
            raise UsageError(f"The episode is over ({episode.stop_reason})")
        everything = len(episode.segments)
        observation = await blocking.call(
            lambda: observation_of(resources, episode, list, appended=everything)
        )
        return BaselineReply(reply=await asyncio.to_thread(baseline, observation))

    return router


def _table_view(table: Table, engine: Engine, named_only: bool) -> TableView:
    """An episode whose prompt holds only the tables' names is shown no more here."""
    parents = {column: key.table for key in table.foreign_keys for column in key.columns}
    columns = [
        ColumnView(
            name=column.name,
            sql_name=engine.name_text(column.name),
            type=column.type,
            primary=column.name in table.primary_key,
            references=parents.get(column.name),
        )
        for column in (() if named_only else table.columns)
    ]
    return TableView(
        name=table.name,
        sql_name=engine.name_text(table.name),
        row_count=None if named_only else table.row_count,
        columns=columns,
    )
