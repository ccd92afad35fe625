"""`/reset`, `/step` and `/state`. OpenEnv's own make a new environment for every call."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

from fastapi import APIRouter, Body, Query, Request, Response
from openenv.core.env_server.types import Action, Observation, State
from pydantic import (
    BaseModel,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic_core import to_json
from starlette.routing import Route

from sql_env.errors import UsageError, summary
from sql_env.server.blocking import Departure
from sql_env.server.host.gate import BODY
from sql_env.server.host.service import HostedEnvironment, Service, envelope_fields
from sql_env.server.host.store import Caller, Stored


@dataclass(slots=True)
class StoredEpisode:
    """Resets, steps and reads an episode that is kept in the store between requests.

    With no `id`, it is the newest that `caller` started and nobody has named. A reset or a step
    fills in the `id`.
    """

    service: Service
    id: str | None
    departure: Departure
    caller: Caller | None = None

    @classmethod
    def of_request(cls, service: Service, request: Request, episode_id: str | None) -> Self:
        return cls(service, episode_id, departure_of(request), Caller.of_request(request))

    async def reset(self, options: Mapping[str, Any]) -> Any:
        environment = self.service.environment()
        work = partial(environment.reset, **{**options, "episode_id": self.id})
        observation = await self.service.play("reset", work, self.departure)
        caller = self.caller if self.id is None else None
        task = str(getattr(observation, "task_id", ""))
        self.service.store.add(environment.episode, caller, done=observation.done, task=task)
        self.id = environment.episode.id
        return observation

    async def step(self, action: Action) -> Any:
        environment, stored = self._resume()
        work = partial(environment.step, action)
        observation = await self.service.play("step", work, self.departure)
        stepped = replace(stored, episode=environment.episode)
        self.service.store.update(stepped, done=observation.done)
        self.id = stored.episode.id
        return observation

    def state(self) -> State:
        return self._resume()[0].state

    def _resume(self) -> tuple[HostedEnvironment, Stored]:
        stored = self.service.store.get(self.id, self.caller)
        environment = self.service.environment()
        environment.episode = stored.episode
        return environment, stored


class ResetInfo(BaseModel):
    """What a reset did, in words."""

    message: str


def episode_routes(service: Service) -> tuple[APIRouter, list[Route]]:
    """Serve `/reset`, `/step` and `/state`. The first two also come as plain routes."""
    router = APIRouter(tags=["Episodes"])
    options_body: Any = Annotated[service.options | None, Body()]
    step_body: Any = _step_request(service)
    reply = create_model(
        "Reply",
        observation=(service.observation, ...),
        reward=(float | None, ...),
        done=(bool, ...),
        episode_id=(str, ...),
    )
    reset_reply = create_model("ResetReply", __base__=reply, info=(ResetInfo, ...))

    @router.post("/reset", response_model=reset_reply)
    async def reset(request: Request, options: options_body = None) -> Response:
        """Start an episode."""
        given = service.read_options(options)
        caller = Caller.of_request(request)
        episode = StoredEpisode(service, given.get("episode_id"), departure_of(request), caller)
        observation = await episode.reset(given)
        task_id = getattr(observation, "task_id", None)
        info = ResetInfo(message=f"Task {task_id} loaded." if task_id else "Episode started.")
        response = _reply(observation, episode, info=info)
        if given.get("episode_id") is None:
            response.headers["Set-Cookie"] = caller.cookie_header(request)
        return response

    @router.post("/step", response_model=reply)
    async def step(request: Request, body: step_body) -> Response:
        """Play one action."""
        episode = StoredEpisode.of_request(service, request, body.episode_id)
        return _reply(await episode.step(service.read_action(body.action)), episode)

    @router.get("/state", response_model=service.state)
    async def state(
        request: Request, episode_id: Annotated[str | None, Query(max_length=255)] = None
    ) -> Response:
        """Read an episode's state."""
        episode = StoredEpisode.of_request(service, request, episode_id)
        return Response(to_json(episode.state()), media_type="application/json")

    return router, [_plain("/reset", reset, options_body), _plain("/step", step, step_body)]


def _plain(path: str, endpoint: Callable[..., Awaitable[Response]], body_type: Any) -> Route:
    """Call an endpoint without FastAPI, whose routing and arguments cost as much as most steps."""
    adapter = TypeAdapter(body_type)

    async def call(request: Request) -> Response:
        try:
            body = adapter.validate_python(request.scope[BODY], from_attributes=True)
        except ValidationError as error:
            problems = ({**each, "loc": ("body", *each["loc"])} for each in error.errors())
            raise UsageError(summary(problems)) from None
        return await endpoint(request, body)

    return Route(path, call, methods=["POST"])


def _step_request(service: Service) -> type[BaseModel]:
    action: Any = service.action
    if service.text_field:
        action = Annotated[
            Annotated[action, Tag("object")]
            | Annotated[str, Field(max_length=1_000_000), Tag("text")],
            Discriminator(lambda value: "text" if isinstance(value, str) else "object"),
        ]
    return create_model(
        "StepRequest",
        # A misspelt episode_id must not send the step to another episode.
        __config__={"extra": "forbid"},
        action=(action, ...),
        episode_id=(str | None, Field(None, max_length=255)),
        timeout_s=(float | None, Field(None, description="OpenEnv's; not used")),
        request_id=(str | None, Field(None, description="OpenEnv's; not used")),
    )


def _reply(observation: Observation, episode: StoredEpisode, **more: object) -> Response:
    rest = to_json({"episode_id": episode.id, **more}).removeprefix(b"{")
    body = b"{%b,%b" % (envelope_fields(observation), rest)
    return Response(body, media_type="application/json")


def departure_of(request: Request) -> Departure:
    """Make the function that waits for a request's client to go away."""

    async def departure() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    return departure
