"""The web page: its files, finding it a task, and what it shows beyond an observation.

The page is the plain files of `static/`, with no build step. It plays through `/reset` and `/step`.
The routes under `/web/` serve only the page, and may change with it.
"""

import asyncio
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from itertools import groupby, islice
from pathlib import PurePath
from typing import Annotated, cast

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from sql_env.errors import NotFoundError, UsageError
from sql_env.models import SQLObservation
from sql_env.server import blocking
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.render import checks_shown
from sql_env.server.engines.result import QueryError
from sql_env.server.engines.schema import Table
from sql_env.server.episode.checks import Check, checks_of
from sql_env.server.episode.draw import TaskInfo, task_info
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import Episode, loss_mask_of, tokens_of
from sql_env.server.episode.steps import observation_of
from sql_env.server.grading.compare.miss import Explanation, explanation_of
from sql_env.server.host.gate import KeylessPages
from sql_env.server.kinds import kind_of
from sql_env.server.routes.api import SQLService
from sql_env.server.tasks.catalogue import Catalogue
from sql_env.server.tasks.split import Split
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import Difficulty, Mode

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Any site may frame the page, as a Space does. That is safe because there is no cookie: a framed
# page has no API key until the visitor types it there.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_FILES = {
    file.name: file.read_bytes()
    for file in (files("sql_env.server.routes") / "static").iterdir()
    if PurePath(file.name).suffix in _MEDIA_TYPES
}
_PAGE = _FILES.pop("index.html")

# A search reads its tasks in small blocks, and one request reads only so many. The page asks for
# the rest, so a search stops when its visitor does.
_REQUEST_BLOCKS = 100
_PAGE_TASKS = 30
_MOST_PASSED_OVER = 100
_MAX_TOKENS = 250_000  # each is decoded on its own, and becomes a string in the reply

_Name = Annotated[str, Query(max_length=255)]
_EpisodeId = Annotated[str, Query(max_length=255)]

Baseline = Callable[[SQLObservation], str]
"""A policy that gives its next reply. It sees what any agent sees, and never the task."""


def keyless_pages() -> KeylessPages:
    """List the files that need no key. Without one, `/web` is the page under status 401."""
    return KeylessPages(
        open_paths=frozenset({"/", "/web/", *(f"/web/static/{name}" for name in _FILES)}),
        sign_in_pages={
            "/web": Response(_PAGE, 401, {**_HEADERS, "WWW-Authenticate": "Bearer"}, "text/html")
        },
    )


def page_routes() -> APIRouter:
    """Serve the page's own files."""
    router = APIRouter(include_in_schema=False)
    methods = ["GET", "HEAD"]

    # Addresses are relative, so that they hold behind a proxy's scheme and prefix.
    @router.api_route("/", methods=methods)
    async def root(request: Request) -> Response:
        return _redirect("web", request)

    @router.api_route("/web/", methods=methods)
    async def with_slash(request: Request) -> Response:
        return _redirect("../web", request)

    @router.api_route("/web", methods=methods)
    async def page() -> Response:
        return Response(_PAGE, headers=_HEADERS, media_type="text/html")

    @router.api_route("/web/static/{name}", methods=methods)
    async def static(name: str) -> Response:
        if name not in _FILES:
            raise NotFoundError("The page has no such file")
        return Response(_FILES[name], 200, _HEADERS, _MEDIA_TYPES[PurePath(name).suffix])

    return router


def _redirect(address: str, request: Request) -> Response:
    query = str(request.query_params)
    return RedirectResponse(f"{address}?{query}" if query else address)


class FoundTasks(BaseModel):
    """Some of the tasks that match a search."""

    tasks: list[TaskInfo]
    resume: int | None
    """The `start` from which to go on, or None once every task has been read."""
    total: int
    """How many tasks there are to read."""


def search_routes(resources: Resources) -> APIRouter:
    """Serve the page's search for a task, and its button for the next one."""
    router = APIRouter(prefix="/web", include_in_schema=False)
    catalogue = resources.catalogue
    # However many visitors search, they compete with the episodes as one thread.
    reading = asyncio.Lock()

    @router.get("/search")
    async def search(
        split: _Name,
        text: Annotated[str, Query(max_length=500)] = "",
        difficulty: Difficulty | None = None,
        start: Annotated[int, Query(ge=0)] = 0,
    ) -> FoundTasks:
        """Find the task with this id, then matches in `split`, then those in the other splits."""
        text = text.strip()
        others = [name for name in catalogue.splits if name != split] if text else []
        splits = [catalogue.split(name) for name in (split, *others)]
        total = sum(each.size for each in splits)
        if named := _with_id(catalogue, text):
            return FoundTasks(tasks=[task_info(named)], resume=None, total=total)

        named = _with_id(catalogue, f"{split}/{text}")
        tasks = [named] if named and not start else []
        for _ in range(_REQUEST_BLOCKS):
            if start >= total or len(tasks) == _PAGE_TASKS:
                break
            part, first = _place_of(splits, start)
            async with reading:
                found, end = await asyncio.to_thread(part.search, text, first, difficulty)
            matches = (cast(Task, task) for task in map(part.at, found) if task != named)
            tasks += islice(matches, _PAGE_TASKS - len(tasks))
            start += (tasks[-1].index + 1 if len(tasks) == _PAGE_TASKS else end) - first
        resume = start if start < total else None
        return FoundTasks(tasks=[task_info(task) for task in tasks], resume=resume, total=total)

    @router.get("/next")
    async def next_task(
        split: _Name, difficulty: Difficulty | None = None, after: _Name = ""
    ) -> TaskInfo:
        """Find the next task that can be played. After the last comes the first."""
        tasks = catalogue.matching([split], difficulty)
        if not tasks:
            raise NotFoundError(f"{split} has no {difficulty or 'usable'} tasks.")
        positions = catalogue.split(split).matching(difficulty, None)
        first = bisect_right(positions, catalogue.get(after).index) if after else 0

        def first_playable() -> Task:
            for ahead in range(min(len(tasks), _MOST_PASSED_OVER)):
                task = tasks[(first + ahead) % len(tasks)]
                with suppress(QueryError):
                    kind_of(resources.prepared, task).check()
                    return task
            raise NotFoundError(f"The next tasks of {split} have gold queries that do not run.")

        return task_info(await blocking.call(first_playable))

    return router


def _with_id(catalogue: Catalogue, task_id: str) -> Task | None:
    name = task_id.partition("/")[0]
    entry = catalogue.split(name).get(task_id) if name in catalogue.splits else None
    return entry if isinstance(entry, Task) else None


def _place_of(splits: Sequence[Split], position: int) -> tuple[Split, int]:
    """Turn a position among all the splits' tasks into a split and a position in it."""
    for split in splits:
        if position < split.size:
            break
        position -= split.size
    return split, position


class Setup(BaseModel):
    """What the page needs to know of the server before it plays."""

    splits: dict[str, int]
    split: str
    mode: Mode
    tokenizer: str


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
    checks: list[str]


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


def view_routes(service: SQLService, baseline: Baseline) -> APIRouter:
    """Serve what the page shows beyond an observation. `baseline` is the policy that it offers."""
    router = APIRouter(prefix="/web", include_in_schema=False)
    resources, store = service.resources, service.store
    catalogue = resources.catalogue

    def short_episode(episode_id: str) -> Episode:
        """Get an episode, if it is short enough to be read from end to end."""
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
        )

    @router.get("/tables")
    async def tables(episode_id: _EpisodeId) -> list[TableView]:
        episode: Episode = store.get(episode_id).episode
        database = (await blocking.call(lambda: episode.task(resources))).database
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

    @router.post("/review")
    async def review(step: SQLObservation) -> Review:
        if step.reward_breakdown is None:
            raise UsageError("Only a graded step can be reviewed")
        explanation = step.miss and explanation_of(step.miss, step.kind)
        return Review(checks=checks_of(step), explanation=explanation)

    @router.get("/baseline")
    async def baseline_move(episode_id: _EpisodeId) -> BaselineReply:
        episode = short_episode(episode_id)
        if episode.stop_reason:
            raise UsageError(f"The episode is over ({episode.stop_reason})")
        task = await blocking.call(lambda: episode.task(resources))
        observation = observation_of(resources, episode, task, list)
        return BaselineReply(reply=await asyncio.to_thread(baseline, observation))

    return router


def _table_view(table: Table, engine: Engine, named_only: bool) -> TableView:
    """Describe a table. If the prompt holds only the tables' names, so does this."""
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
        checks=[] if named_only else checks_shown(table),
    )
