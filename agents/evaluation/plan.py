"""What a run needs to know before it starts: its tasks, and the engines that will grade them."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from sql_env.agents.connect import Target
from sql_env.errors import DataError, NotFoundError, UsageError
from sql_env.options import EpisodeOptions
from sql_env.server.chat.endpoint import LOOPBACK_HOSTS
from sql_env.server.engines.registry import DEFAULT_ENGINE, ENGINES
from sql_env.server.episode.resources import load_resources, settings_for
from sql_env.server.episode.styles import load_styles
from sql_env.server.files import file_encoding, read_lines
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import BUILT_IN_STYLES, EngineName

Model = TypeVar("Model", bound=BaseModel)

_PAGE = 1000
_PREPARED_PAGE = 20  # A server may have to prepare each of these tasks before it answers.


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


class _Page(BaseModel):
    tasks: list[ListedTask]
    total: int


class _Metadata(BaseModel):
    engines: dict[str, str] = {}  # An older server reports none.
    usual_engines: list[str] = [DEFAULT_ENGINE.dialect]


class _Refusal(BaseModel):
    detail: str
    code: str


def list_tasks(
    target: Target, split: str, difficulty: str | None = None, limit: int | None = None
) -> list[ListedTask]:
    """A split's first tasks, or all, in order. There is at least one."""
    if target.url is None:
        catalogue = load_resources(settings_for(target.data)).catalogue
        selected = catalogue.select(split, difficulty)[:limit]
        return list(map(ListedTask.of, selected))
    return list(islice(_served(target, split, difficulty), limit))


def named_tasks(target: Target, names: Iterable[str], split: str) -> list[ListedTask]:
    """The tasks with these ids, each once, in order. An id with no slash is one of `split`."""
    ids = list(dict.fromkeys(name if "/" in name else f"{split}/{name}" for name in names))
    if target.url is None:
        tasks = map(load_resources(settings_for(target.data)).catalogue.get, ids)
        return list(dict.fromkeys(map(ListedTask.of, tasks)))
    found: dict[str, ListedTask] = {}
    for name in splits_of(ids):
        wanted = {task_id for task_id in ids if task_id.startswith(f"{name}/")}
        matches = (task for task in _served(target, name) if task.task_id in wanted)
        found |= {task.task_id: task for task in islice(matches, len(wanted))}
    if missing := [task_id for task_id in ids if task_id not in found]:
        raise NotFoundError(f"{target.url} has no task {missing[0]!r}")
    return [found[task_id] for task_id in ids]


def splits_of(ids: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(task_id.partition("/")[0] for task_id in ids))


def read_ids(path: Path) -> list[str]:
    """An id a line. A spreadsheet may have quoted it, or put empty cells after it."""
    lines = (line.strip().rstrip(",;") for line in read_lines(path, file_encoding(path)))
    if ids := [name for line in lines if (name := line.strip('"').strip())]:
        return ids
    raise DataError(f"{path} names no task. Give an id a line, such as ecommerce/1")


def drawn_tasks(
    target: Target, split: str, difficulty: str | None, db_id: str | None, engine: EngineName | None
) -> list[ListedTask]:
    """The matching tasks that a random draw may give."""
    if target.url is not None:
        filters = {"db_id": db_id, "drawn": True, "engine": engine}
        return list(_served(target, split, difficulty, _PREPARED_PAGE, **filters))
    resources = load_resources(settings_for(target.data))
    tasks = resources.catalogue.select(split, difficulty, db_id)
    return [ListedTask.of(task) for task in tasks if resources.can_draw(task, engine)]


def _served(
    target: Target, split: str, difficulty: str | None = None, limit: int = _PAGE, **filters: Any
) -> Iterator[ListedTask]:
    filters |= {"split": split, "difficulty": difficulty, "limit": limit}
    filters = {name: value for name, value in filters.items() if value}
    first = _get(target, "/tasks", _Page, **filters)
    if not first.total:
        raise NotFoundError(f"No {difficulty or 'usable'} task in {split}")
    yield from first.tasks
    for offset in range(limit, first.total, limit):
        yield from _get(target, "/tasks", _Page, **filters, offset=offset).tasks


def digest_of(tasks: Sequence[ListedTask]) -> str:
    """A question's kind is left out, so that a run from before there were kinds resumes."""
    listed = [asdict(task) for task in tasks]
    for task in listed:
        if task["kind"] == "question":
            del task["kind"]
    return hashlib.sha256(to_json(listed)).hexdigest()[:16]


async def check_options(
    target: Target, options: EpisodeOptions, tasks: Sequence[ListedTask] = ()
) -> None:
    """Raise now if the target refuses the options, or task after task would seem unplayable."""
    if not options.changed():
        return
    async with target.connect() as connection:
        seen = await connection.reset(task_id="ecommerce/1", view="text", **options.for_reset())
    dialogue = next((task for task in tasks if task.kind == "dialogue"), None)
    if dialogue and seen.reply_style == "single_turn":
        raise UsageError(
            f"{dialogue.task_id} is a dialogue, but the {options.style} style takes only one "
            "reply. Choose another --style, or other tasks"
        )


def style_digest(target: Target, style: str) -> str | None:
    """Of a user's own style that is played in this process."""
    if target.url or style in BUILT_IN_STYLES:
        return None
    return load_styles(settings_for(target.data, target.styles).styles)[style].digest


def engine_versions(target: Target, chosen: EngineName | None) -> dict[str, str]:
    """Of those that may grade. A translated gold is checked on the default engine too."""
    named = chosen and [DEFAULT_ENGINE.dialect, chosen]
    if target.url is None:
        usual = [engine.dialect for engine in load_resources(settings_for(target.data)).engines()]
        return {name: ENGINES[name].version for name in named or usual}
    server = _get(target, "/metadata", _Metadata)
    return {k: v for k, v in server.engines.items() if k in (named or server.usual_engines)}


def _get(target: Target, route: str, model: type[Model], **params: Any) -> Model:
    url = str(target.url)
    scheme, _, rest = url.rpartition("://")
    base = f"{'https' if scheme in ('https', 'wss') else 'http'}://{rest.rstrip('/')}"
    try:
        response = httpx.get(
            base + route,
            params=params,
            headers={"X-API-Key": target.api_key} if target.api_key else None,
            timeout=600 if params.get("drawn") else 60,
            trust_env=httpx.URL(base).host not in LOOPBACK_HOSTS,
        )
        if response.is_success:
            return model.model_validate_json(response.content)
        detail = _Refusal.model_validate_json(response.content).detail
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ConnectionError(f"{url} cannot be reached: {error}") from error
    except ValidationError:
        detail = f"{url} is not a SQLEnv server: {route} gives HTTP {response.status_code}"
        raise UsageError(detail) from None
    needs_key = response.status_code == 401
    raise UsageError(f"{url} needs its API key in SQL_ENV_API_KEY" if needs_key else detail)
