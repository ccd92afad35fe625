"""One way to reach an environment, whether it is in this process or behind a URL.

A target lists its `tasks`, can `score` replies, and plays episodes through `connect`. OpenEnv and
httpx are imported where they are used, since scoring in this process needs neither.
"""

from __future__ import annotations

import asyncio
import logging
import os
import threading
import time
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import islice
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from sql_env.errors import NotFoundError, RefusedError, ServerError, UsageError
from sql_env.grades import Grade, Grades
from sql_env.options import ScoreOptions
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.episode.draw import task_named
from sql_env.server.episode.resources import Paths, Resources, load_resources, settings_for
from sql_env.server.scoring import Item, blaming, grade_all, renumbering
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import BUILT_IN_STYLES, EngineName

if TYPE_CHECKING:
    import httpx

    from sql_env.client import SQLEnvClient
    from sql_env.models import Connection, SQLAction, SQLObservation

logger = logging.getLogger(__name__)

T = TypeVar("T")
Model = TypeVar("Model", bound=BaseModel)

_PAGE = 1000
_PREPARED_PAGE = 20  # A server may have to prepare each of these tasks before it answers.
# These are well inside a server's default limits, and brief enough for a proxy's timeout.
_REQUEST_ITEMS = 128
_REQUEST_BYTES = 500_000
_TEMPORARY_STATUSES = (429, 502, 503, 504)
_CONNECT_SECONDS = 10


def target_for(
    url: str | None = None,
    api_key: str | None = None,
    data: Paths | None = None,
    tokenizer: object = None,
    system_prompt: str | None = None,
    styles: Paths | None = None,
) -> Target:
    """Return the server at `url`, or else an environment in this process."""
    if url is None:
        return LocalTarget(data, tokenizer, system_prompt, styles)
    if data:
        raise UsageError("Give a URL or data, not both: a server reads its own SQL_ENV_DATA")
    if styles:
        raise UsageError("Give a URL or a style's file, not both: a server has its own styles")
    if system_prompt is not None:
        raise UsageError("Give a URL or a system prompt, not both: a server has its own")
    return RemoteTarget(url, api_key, tokenizer)


@dataclass(frozen=True, slots=True)
class ListedTask:
    """What any client may know of a task."""

    task_id: str
    db_id: str
    question: str
    kind: str = "question"

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(task.id, task.database.name, task.question, task.kind)


class TaskFilter(NamedTuple):
    """Some of a split's tasks, and the engine on which they are to be played."""

    split: str
    difficulty: str | None = None
    db_id: str | None = None
    engine: EngineName | None = None


@dataclass(frozen=True)
class LocalTarget:
    """An environment in this process. The fields are the arguments of `SQLEnvironment`."""

    data: Paths | None = None
    tokenizer: object = None
    system_prompt: str | None = None
    styles: Paths | None = None

    @cached_property
    def _resources(self) -> Resources:
        return load_resources(settings_for(self.data, self.styles))

    def check(self) -> None:
        """Load the data, so that a fault in it is raised now and not on first use."""
        _ = self._resources

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        """Open a connection. Each episode that is played at the same time needs its own."""
        from sql_env.server.sql_environment import SQLEnvironment

        env = SQLEnvironment(
            self.system_prompt, self.tokenizer, self.data, styles=self.styles, return_tensors=None
        )
        yield SimpleNamespace(reset=env.reset_async, step=env.step_async)

    def score(self, items: Sequence[Item], options: ScoreOptions) -> list[Grade]:
        """Grade replies with no episode."""
        return grade_all(self._resources, items, options)

    def tasks(
        self, split: str, difficulty: str | None = None, limit: int | None = None
    ) -> list[ListedTask]:
        """List a split's first tasks, or all, in order. There is at least one."""
        return list(map(ListedTask.of, self._resources.catalogue.select(split, difficulty)[:limit]))

    def named_tasks(self, ids: Sequence[str]) -> list[ListedTask]:
        """List the tasks that have these ids, each once, in order."""
        return list(dict.fromkeys(map(ListedTask.of, map(self._resources.catalogue.get, ids))))

    def task(self, name: str | int) -> Task:
        """Find a task, gold and all, which only this process can."""
        return task_named(self._resources.catalogue, name)

    def count(self, wanted: TaskFilter, before: str | None = None) -> int:
        """Count the matching tasks, or those that come before the task with some id."""
        catalogue = self._resources.catalogue
        tasks = catalogue.matching([wanted.split], wanted.difficulty, wanted.db_id)
        return len(tasks) if before is None else tasks.count_before(catalogue.get(before))

    def drawn_tasks(self, wanted: TaskFilter, start: int, stop: int) -> list[ListedTask]:
        """List those in a range of the matching tasks that a random draw may give."""
        resources = self._resources
        tasks = resources.catalogue.matching([wanted.split], wanted.difficulty, wanted.db_id)
        return [ListedTask.of(t) for t in tasks[start:stop] if resources.can_draw(t, wanted.engine)]

    def engine_versions(self, chosen: EngineName | None) -> dict[str, str]:
        """Return the version of each engine that may grade."""
        usual = [engine.dialect for engine in self._resources.engines()]
        return {name: ENGINES[name].version for name in _grading_engines(chosen, usual)}

    def style_digest(self, style: str) -> str | None:
        """Return a digest of the templates of a user's own style."""
        return None if style in BUILT_IN_STYLES else self._resources.styles[style].digest


class _Page(BaseModel):
    tasks: list[ListedTask]
    total: int
    offset: int = 0


class _Metadata(BaseModel):
    engines: dict[str, str] = {}
    usual_engines: list[str] = [DEFAULT_ENGINE.dialect]


class _Problem(BaseModel):
    detail: str
    code: str
    item: int | None = None


@dataclass
class RemoteTarget:
    """A server. Its methods do what those of `LocalTarget` do."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    tokenizer: object = None
    """The model's tokenizer, which a rollout compares with the server's."""
    timeout_s: float = 600.0
    retry_timeout_s: float = 60.0
    _has_scored: bool = field(default=False, init=False)

    @property
    def _http_url(self) -> str:
        scheme, _, rest = self.url.rstrip("/").rpartition("://")
        return f"{scheme.replace('ws', 'http') or 'http'}://{rest}"

    def check(self) -> None:
        """Refuse a URL that no server can have."""
        import httpx

        try:
            address = httpx.URL(self._http_url)
        except httpx.InvalidURL as error:
            raise UsageError(f"{self.url!r} is not a URL: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise UsageError(f"{self.url!r} is not a server's URL, such as http://localhost:7860")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        from sql_env.client import SQLEnvClient

        async with SQLEnvClient(self.url, api_key=self.api_key, return_tensors=None) as client:
            yield _RemoteConnection(client)

    def score(self, items: Sequence[Item], options: ScoreOptions) -> list[Grade]:
        texts = [item.model_dump_json(exclude_none=True).encode() for item in items]
        return [grade for part in _parts(texts) for grade in self._score(texts, part, options)]

    def tasks(
        self, split: str, difficulty: str | None = None, limit: int | None = None
    ) -> list[ListedTask]:
        return list(islice(self._listed(split, difficulty), limit))

    def named_tasks(self, ids: Sequence[str]) -> list[ListedTask]:
        found: dict[str, ListedTask] = {}
        for name in splits_of(ids):
            wanted = {task_id for task_id in ids if task_id.startswith(f"{name}/")}
            matches = (task for task in self._listed(name) if task.task_id in wanted)
            found |= {task.task_id: task for task in islice(matches, len(wanted))}
        if missing := [task_id for task_id in ids if task_id not in found]:
            raise NotFoundError(f"{self.url} has no task {missing[0]!r}")
        return [found[task_id] for task_id in dict.fromkeys(ids)]

    def count(self, wanted: TaskFilter, before: str | None = None) -> int:
        page = self._page(**wanted._asdict(), first=before, limit=1)
        return page.total if before is None else page.offset

    def drawn_tasks(self, wanted: TaskFilter, start: int, stop: int) -> list[ListedTask]:
        page = partial(self._page, **wanted._asdict(), drawn=True)
        offsets = range(start, stop, _PREPARED_PAGE)
        pages = (page(offset=n, limit=min(_PREPARED_PAGE, stop - n)) for n in offsets)
        return [task for each in pages for task in each.tasks]

    def engine_versions(self, chosen: EngineName | None) -> dict[str, str]:
        server = self._get("/metadata", _Metadata)
        names = _grading_engines(chosen, server.usual_engines)
        return {name: version for name, version in server.engines.items() if name in names}

    def style_digest(self, style: str) -> None:
        """Return nothing, since a server does not show its templates."""

    def _listed(self, split: str, difficulty: str | None = None) -> Iterator[ListedTask]:
        page = partial(self._page, split=split, difficulty=difficulty, limit=_PAGE)
        if not (first := page()).total:
            raise NotFoundError(f"No {difficulty or 'usable'} task in {split}")
        yield from first.tasks
        for offset in range(_PAGE, first.total, _PAGE):
            yield from page(offset=offset).tasks

    def _page(self, **params: Any) -> _Page:
        return self._get("/tasks", _Page, **{name: one for name, one in params.items() if one})

    def _get(self, route: str, model: type[Model], **params: Any) -> Model:
        import httpx

        try:
            response = self._send("GET", route, 600 if params.get("drawn") else 60, params=params)
            return _read(response, model)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConnectionError(f"{self.url} cannot be reached: {error}") from error
        except ValidationError:
            cause = f"{self.url} is not a SQLEnv server: {route} gives HTTP {response.status_code}"
        except ServerError as error:
            needs_key = response.status_code == 401
            cause = f"{self.url} needs its API key in SQL_ENV_API_KEY" if needs_key else str(error)
        raise UsageError(cause)

    def _score(self, texts: Sequence[bytes], part: range, options: ScoreOptions) -> list[Grade]:
        # The body is the options' object, with `items` put in as its first member.
        listed, rest = b",".join(texts[n] for n in part), to_json(options, exclude_none=True)[1:]
        response = self._post_score(b'{"items":[%b],%b' % (listed, rest))
        is_too_large = response.status_code == 413
        if is_too_large and len(part) > 1:
            halves = part[: len(part) // 2], part[len(part) // 2 :]
            return [grade for half in halves for grade in self._score(texts, half, options)]
        with blaming(part[0]) if is_too_large else renumbering(part):
            return _grades_in(response)

    def _post_score(self, body: bytes) -> httpx.Response:
        """Send the request again if it is lost, which is safe since scoring changes nothing."""
        import httpx

        url, give_up, pause = self._http_url, None, 0.05
        while True:
            try:
                response = self._send("POST", "/score", self.timeout_s, content=body)
            except httpx.ReadTimeout as error:
                raise TimeoutError(f"{url} gave no grades in {self.timeout_s:g} s") from error
            except httpx.TransportError as error:
                problem = f"{url} cannot be reached: {error}"
                if not self._has_scored:  # It is more likely a wrong address than a restart.
                    raise ConnectionError(problem) from error
            else:
                self._has_scored = True
                if response.status_code not in _TEMPORARY_STATUSES:
                    return response
                problem = f"{url} gives HTTP {response.status_code}"
            if give_up is None:
                give_up = time.monotonic() + self.retry_timeout_s
                logger.warning("%s; retrying for %g s", problem, self.retry_timeout_s)
            if time.monotonic() + pause > give_up:
                raise ConnectionError(problem)
            time.sleep(pause)
            pause = min(2 * pause, 2.0)

    def _send(self, method: str, route: str, timeout_s: float, **request: Any) -> httpx.Response:
        import httpx

        from sql_env.server.chat.endpoint import LOOPBACK_HOSTS

        url = httpx.URL(self._http_url + route)
        return _http_client(os.getpid(), use_proxy=url.host not in LOOPBACK_HOSTS).request(
            method,
            url,
            headers={"X-API-Key": self.api_key} if self.api_key else None,
            timeout=httpx.Timeout(timeout_s, connect=_CONNECT_SECONDS),
            **request,
        )


Target = LocalTarget | RemoteTarget


def splits_of(ids: Iterable[str]) -> list[str]:
    """List the splits that these task ids name, each once."""
    return list(dict.fromkeys(task_id.partition("/")[0] for task_id in ids))


def _grading_engines(chosen: EngineName | None, usual: Sequence[str]) -> Sequence[str]:
    """Name the engines that may grade. A translated gold is checked on the default one too."""
    return [DEFAULT_ENGINE.dialect, chosen] if chosen else usual


@cache
def _http_client(process_id: int, *, use_proxy: bool) -> httpx.Client:
    """Share one client in a process. A fork must not read replies from its parent's sockets."""
    import httpx

    return httpx.Client(trust_env=use_proxy, limits=httpx.Limits(max_connections=None))


def _read(response: httpx.Response, model: type[Model]) -> Model:
    """Parse a reply, or raise the server's error. Any other body raises ValidationError."""
    if response.is_success:
        return model.model_validate_json(response.content)
    problem = _Problem.model_validate_json(response.content)
    if not response.is_client_error:
        raise ServerError(problem.detail, problem.code)
    error = RefusedError(problem.detail.removeprefix(f"Item {problem.item}: "), problem.code)
    error.item = problem.item
    raise error


def _grades_in(response: httpx.Response) -> list[Grade]:
    try:
        return _read(response, Grades).grades
    except ValidationError:
        cause = f"{response.url} gives HTTP {response.status_code}, and no grades"
    except RefusedError as error:
        if str(error) != "Not Found":
            raise
        cause = f"There is no {response.url}: check the URL, or update the server"
    raise ServerError(cause)


def _parts(texts: Sequence[bytes]) -> Iterator[range]:
    """Yield the positions that go in each request."""
    start = size = 0
    for position, text in enumerate(texts):
        is_full = size + len(text) > _REQUEST_BYTES or position - start == _REQUEST_ITEMS
        if is_full and position > start:
            yield range(start, position)
            start, size = position, 0
        size += len(text)
    if texts:
        yield range(start, len(texts))


@dataclass(frozen=True, slots=True)
class _RemoteConnection:
    client: SQLEnvClient

    async def reset(self, **options: Any) -> SQLObservation:
        return (await self.client.reset(**options)).observation

    async def step(self, action: SQLAction | str) -> SQLObservation:
        return (await self.client.step(action)).observation


class BlockingConnection:
    """A connection that any thread may use, even inside an event loop. It closes when dropped."""

    def __init__(self, target: Target) -> None:
        self._loop = _shared_loop(os.getpid())
        self._stack = AsyncExitStack()
        self._connection = self._run(self._stack.enter_async_context(target.connect()))
        weakref.finalize(self, _close_soon, self._stack, self._loop).atexit = False

    def reset(self, **options: Any) -> SQLObservation:
        return self._run(self._connection.reset(**options))

    def step(self, action: SQLAction | str) -> SQLObservation:
        return self._run(self._connection.step(action))

    def close(self) -> None:
        self._run(self._stack.aclose())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _close_soon(stack: AsyncExitStack, loop: asyncio.AbstractEventLoop) -> None:
    """Close without waiting, since the garbage collector may run on the loop's own thread."""
    asyncio.run_coroutine_threadsafe(stack.aclose(), loop)


@cache
def _shared_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One loop keeps every connection alive while the trainer computes. A fork needs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="sql-env-connections", daemon=True).start()
    return loop
