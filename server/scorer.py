"""The reward of an exam, here or on a server, for a trainer that has its own prompt and loop."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from sql_env.errors import RefusedError, ServerError, UsageError
from sql_env.options import ScoreOptions
from sql_env.server.chat.endpoint import LOOPBACK_HOSTS
from sql_env.server.episode.resources import Paths, load_resources, settings_for
from sql_env.server.host.failures import validated
from sql_env.server.scoring import (
    Grade,
    Grades,
    Item,
    LocalItem,
    blaming,
    grade_all,
    renumbering,
)

logger = logging.getLogger(__name__)

# Well inside a server's default limits, and brief enough for a proxy's timeout.
_REQUEST_ITEMS = 128
_REQUEST_BYTES = 500_000
_TEMPORARY_STATUSES = (429, 502, 503, 504)
_CONNECT_SECONDS = 10


class _Problem(BaseModel):
    detail: str
    code: str


@cache
def _client(*, use_proxy: bool) -> httpx.Client:
    return httpx.Client(trust_env=use_proxy, limits=httpx.Limits(max_connections=None))


# A forked child must not read replies from its parent's connections.
os.register_at_fork(after_in_child=_client.cache_clear)


@dataclass(slots=True)
class RemoteGrader:
    """A server's `/score`. Scoring changes nothing, so a request that is lost is sent again."""

    url: str
    api_key: str | None = field(repr=False)
    timeout_s: float
    retry_timeout_s: float
    _was_reached: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        given = self.url if "://" in self.url else f"http://{self.url}"
        scheme, _, rest = given.rstrip("/").partition("://")
        self.url = f"{scheme.replace('ws', 'http')}://{rest}"
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise UsageError(f"{given!r} is not a URL: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise UsageError(f"{given!r} is not a server's URL, such as http://localhost:7860")

    def grade_all(self, items: Sequence[Item], options: ScoreOptions) -> list[Grade]:
        texts = [item.model_dump_json(exclude_none=True).encode() for item in items]
        return [grade for part in _parts(texts) for grade in self._grade(texts, part, options)]

    def _grade(self, texts: Sequence[bytes], part: range, options: ScoreOptions) -> list[Grade]:
        # The options' object, with `items` put in as its first member.
        listed = b",".join(texts[position] for position in part)
        response = self._post(
            b'{"items":[%b],%b' % (listed, to_json(options, exclude_none=True)[1:])
        )
        if response.status_code != 413:
            with renumbering(part):
                return self._grades_in(response)
        if len(part) == 1:
            with blaming(part[0]):
                return self._grades_in(response)
        halves = part[: len(part) // 2], part[len(part) // 2 :]
        return [grade for half in halves for grade in self._grade(texts, half, options)]

    def _grades_in(self, response: httpx.Response) -> list[Grade]:
        try:
            if response.is_success:
                return Grades.model_validate_json(response.content).grades
            problem = _Problem.model_validate_json(response.content)
        except ValidationError:
            status = response.status_code
            raise ServerError(f"{response.url} gives HTTP {status}, and no grades") from None
        if problem.detail == "Not Found":
            raise ServerError(f"There is no {response.url}: check the URL, or update the server")
        error = RefusedError if response.is_client_error else ServerError
        raise error(problem.detail, problem.code)

    def _post(self, body: bytes) -> httpx.Response:
        client = _client(use_proxy=httpx.URL(self.url).host not in LOOPBACK_HOSTS)
        give_up, pause = None, 0.05
        while True:
            try:
                response = client.post(
                    f"{self.url}/score",
                    content=body,
                    headers={"X-API-Key": self.api_key} if self.api_key else None,
                    timeout=httpx.Timeout(self.timeout_s, connect=_CONNECT_SECONDS),
                )
            except httpx.ReadTimeout as error:
                raise TimeoutError(f"{self.url} gave no grades in {self.timeout_s:g} s") from error
            except httpx.TransportError as error:
                problem = f"{self.url} cannot be reached: {error}"
                if not self._was_reached:  # It is more likely a wrong address than a restart.
                    raise ConnectionError(problem) from error
            else:
                self._was_reached = True
                if response.status_code not in _TEMPORARY_STATUSES:
                    return response
                problem = f"{self.url} gives HTTP {response.status_code}"
            if give_up is None:
                give_up = time.monotonic() + self.retry_timeout_s
                logger.warning("%s; retrying for %g s", problem, self.retry_timeout_s)
            if time.monotonic() + pause > give_up:
                raise ConnectionError(problem)
            time.sleep(pause)
            pause = min(2 * pause, 2.0)


def _parts(texts: Sequence[bytes]) -> Iterator[range]:
    """The positions that go in each request."""
    start = size = 0
    for position, text in enumerate(texts):
        is_full = size + len(text) > _REQUEST_BYTES or position - start == _REQUEST_ITEMS
        if is_full and position > start:
            yield range(start, position)
            start, size = position, 0
        size += len(text)
    if texts:
        yield range(start, len(texts))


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
        self._options = validated(ScoreOptions, options)
        self._is_remote = url is not None
        self._grade_all: Any
        if url is None:
            self._grade_all = partial(grade_all, load_resources(settings_for(data)))
        elif data:
            raise UsageError("Give a URL or data, not both: a server reads its own SQL_ENV_DATA")
        else:
            self._grade_all = RemoteGrader(url, api_key, timeout_s, retry_timeout_s).grade_all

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
        `evidence`, `alternatives`, `ordered`, `kind` and `faulty_query`. Beside a dialogue's
        `task_id` goes `turn`. Any options among them replace the scorer's.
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
        chosen = self._options
        if options:
            chosen = validated(ScoreOptions, dict(chosen) | options)
        checked = []
        for position, item in enumerate(given):
            with blaming(position):
                checked.append(self._checked(item))
        return self._grade_all(checked, chosen)

    def _checked(self, item: object) -> Item:
        if not isinstance(item, Mapping):
            raise UsageError(f"An item is a mapping with a reply, not {type(item).__name__}")
        # A dataset's cells often arrive as NumPy values.
        fields = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in item.items()}
        if self._is_remote and fields.pop("db", None) is not None:
            raise UsageError("A server opens no file for a client: name its database by db_id")
        return validated(Item if self._is_remote else LocalItem, fields)
