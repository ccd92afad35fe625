"""SQLEnv's own JSON routes: `/tasks`, `/health` and `/score`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Self

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, SkipValidation

from sql_env.errors import DataError, NotFoundError, validated
from sql_env.grades import Grades
from sql_env.models import SQLAction, SQLObservation, SQLState
from sql_env.options import ResetOptions, ScoreOptions
from sql_env.server import blocking
from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.episode.draw import TaskInfo, task_info
from sql_env.server.episode.resources import Resources
from sql_env.server.host.base import HostHealth, find_shortages
from sql_env.server.host.episodes import departure_of
from sql_env.server.host.gate import ADMITTED
from sql_env.server.host.service import Service
from sql_env.server.scoring import MAX_REQUEST_ITEMS, Item, blaming, grade_all
from sql_env.server.sql_environment import SQLEnvironment
from sql_env.server.tasks.task import DatabaseRef
from sql_env.vocabulary import DIFFICULTIES, RULES, Difficulty, EngineName


@dataclass(frozen=True, kw_only=True)
class SQLService(Service):
    """SQLEnv as the host serves it, with the resources that its own routes read."""

    resources: Resources

    @classmethod
    def of(cls, resources: Resources) -> Self:
        return cls(
            name="sql_env",
            settings=resources.settings,
            environment=partial(SQLEnvironment.for_server, resources),
            options=ResetOptions,
            action=SQLAction,
            observation=SQLObservation,
            state=SQLState,
            text_field="action_description",
            resources=resources,
        )

    @property
    def usual_engine(self) -> EngineName:
        """The engine that tools are described for before there is an episode."""
        return self.resources.settings.engine or DEFAULT_ENGINE.dialect


class TaskPage(BaseModel):
    """One page of the tasks that match a request."""

    tasks: list[TaskInfo]
    total: int = Field(description="How many tasks match, on all pages")
    offset: int
    limit: int
    splits: dict[str, int]
    difficulties: tuple[str, ...] = DIFFICULTIES
    graders: tuple[str, ...] = Field(default=RULES, description="Values of reset's `verifier`")


class Health(HostHealth):
    """Whether the server can serve its data."""

    db_exists: bool = Field(description="Every database is there, and looks like one")
    splits: dict[str, int]
    unusable_databases: list[str]


class ScoreRequest(ScoreOptions):
    """The items to grade, and how."""

    # The route checks each item, so that its error reads as it does from `Scorer`.
    items: Annotated[list[SkipValidation[Item]], Field(max_length=MAX_REQUEST_ITEMS)]


def discovery_routes(service: SQLService) -> APIRouter:
    """Serve `/tasks` and `/health`."""
    router, resources = APIRouter(tags=["Server"]), service.resources
    catalogue = resources.catalogue
    splits = {name: len(tasks) for name, tasks in catalogue.splits.items()}

    @router.get("/tasks")
    async def tasks(
        split: str | None = None,
        difficulty: Difficulty | None = None,
        db_id: str | None = None,
        offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
        first: Annotated[str | None, Query(description="A task's id, in place of `offset`")] = None,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        drawn: Annotated[bool, Query(description="Omit tasks that are never sampled")] = False,
        engine: Annotated[EngineName | None, Query(description="The engine for `drawn`")] = None,
    ) -> TaskPage:
        """List the tasks that can be played, a page at a time."""
        if split is not None and split not in splits:
            raise NotFoundError(f"No split {split[:100]!r}. Choose from: {', '.join(splits)}")
        matches = catalogue.matching([split] if split else splits, difficulty, db_id)
        if first is not None:
            offset = matches.count_before(catalogue.get(first))
        page = [
            task_info(task)
            for task in matches[offset : offset + limit]
            if not drawn or await blocking.call(partial(resources.can_draw, task, engine))
        ]
        return TaskPage(tasks=page, total=len(matches), offset=offset, limit=limit, splits=splits)

    @router.get("/health", responses={503: {"model": Health}})
    async def health(request: Request, response: Response) -> Health:
        """Say whether the data can be served. Only a caller with access sees its names."""
        may_name = request.scope[ADMITTED] or not service.settings.has_private_data
        shortages = find_shortages(service)
        unusable = await run_in_threadpool(
            lambda: [ref.name for ref in catalogue.databases if not _is_usable(ref)]
        )
        response.status_code = 503 if unusable or shortages else 200
        return Health(
            status="unhealthy" if unusable or shortages else "healthy",
            shortages=shortages,
            db_exists=not unusable,
            splits=splits if may_name else {},
            unusable_databases=unusable if may_name else [],
        )

    return router


def score_routes(resources: Resources) -> APIRouter:
    """Serve `/score`."""
    router = APIRouter(tags=["Scoring"])

    @router.post("/score")
    async def score(request: Request, body: ScoreRequest) -> Grades:
        """Grade replies with no episode. If one item is at fault, none is graded."""
        items = []
        for position, item in enumerate(body.items):
            with blaming(position):
                items.append(validated(Item, item))
        options = ScoreOptions(**{name: getattr(body, name) for name in ScoreOptions.model_fields})
        work = partial(grade_all, resources, items, options)
        return Grades(grades=await blocking.call(work, departure_of(request)))

    return router


def _is_usable(ref: DatabaseRef) -> bool:
    try:
        if isinstance(ref.location, Path):
            ref.engine.check_file(ref.location)
    except DataError:
        return False
    return True
