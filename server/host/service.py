"""What the routes need to know of an environment, and the figures that are kept of it."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from openenv.core.env_server.types import Action, Observation, State
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from pydantic import BaseModel
from pydantic_core import to_json

from sql_env.errors import UsageError, validated
from sql_env.server import blocking
from sql_env.server.blocking import Departure
from sql_env.server.host.failures import Failure, failure_of
from sql_env.server.host.settings import SHARED_FOLDER, ServerSettings
from sql_env.server.host.store import EpisodeStore

logger = logging.getLogger(__name__)

_SECONDS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10)
_SCORES = (0, 0.1, 0.2, 0.4, 0.6, 0.8, 1)


class HostedEnvironment(Protocol):
    """An OpenEnv environment that is cheap to make, and keeps all that changes in `episode`."""

    episode: Any
    """Picklable, with an `id`; None before reset. It is stored between HTTP calls."""

    def reset(
        self, seed: int | None = ..., episode_id: str | None = ..., **options: Any
    ) -> Any: ...
    def step(self, action: Any) -> Any: ...
    def get_metadata(self) -> BaseModel: ...
    @property
    def state(self) -> State: ...


@dataclass(frozen=True)
class Service:
    """An environment to be served: how to make one, and the models of its messages."""

    name: str
    settings: ServerSettings
    environment: Callable[[], HostedEnvironment]
    options: type[BaseModel]
    action: type[Action]
    observation: type[Observation]
    state: type[State]
    text_field: str | None = None
    """The action's field that a bare string is short for, if it has one."""

    @cached_property
    def metrics(self) -> "Metrics":
        return Metrics(self.name)

    @cached_property
    def store(self) -> EpisodeStore:
        """The HTTP episodes: in memory, or in a file when there are several workers."""
        folder = os.getenv(SHARED_FOLDER)
        file = Path(folder, "episodes") if folder else None
        return EpisodeStore(self.settings.max_sessions, self.settings.idle_seconds, file)

    def read_options(self, data: object) -> dict[str, Any]:
        """Check the reset options that a client sent."""
        return validated(self.options, {} if data is None else data).model_dump(exclude_unset=True)

    def read_action(self, data: object) -> Action:
        """Check the action that a client sent."""
        is_short = isinstance(data, str) and self.text_field
        return validated(self.action, {self.text_field: data} if is_short else data)

    async def play(self, operation: str, work: Callable[[], Any], departure: Departure) -> Any:
        """Carry out a "reset" or a "step", count it, and return its observation."""
        started = time.perf_counter()
        observation = await blocking.call(work, departure)
        self.metrics.played(operation, time.perf_counter() - started, observation)
        return observation

    def report(self, error: Exception) -> Failure:
        """Count an error, log it if it is the server's, and say what the client may hear of it."""
        failure = failure_of(error)
        if isinstance(error, UsageError):
            self.metrics.failed("caller", failure.code)
        else:
            self.metrics.failed("server", type(error).__name__)
            logger.error("A request failed", exc_info=error)
        return failure


class Metrics:
    """One server's counts of sessions, steps, errors and rewards."""

    def __init__(self, prefix: str) -> None:
        self._registry = registry = CollectorRegistry()
        self.sessions = Gauge(
            f"{prefix}_sessions",
            "Open WebSocket sessions",
            registry=registry,
            multiprocess_mode="livesum",
        )
        self._steps = Counter(f"{prefix}_steps", "Steps played", registry=registry)
        latency = Histogram(
            f"{prefix}_latency_seconds",
            "Time to carry out a reset or a step",
            ["operation"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._latency = {operation: latency.labels(operation) for operation in ("reset", "step")}
        self._errors = Counter(
            f"{prefix}_errors",
            "Errors, by whose they are (agent, caller or server) and their kind",
            ["source", "kind"],
            registry=registry,
        )
        self._rewards = Histogram(
            f"{prefix}_episode_reward",
            "Final scores of finished episodes",
            buckets=_SCORES,
            registry=registry,
        )

    def played(self, operation: str, seconds: float, observation: Observation) -> None:
        """Count a reset or a step."""
        self._latency[operation].observe(seconds)
        if operation == "step":
            self._steps.inc()
        fields = vars(observation)
        if error := fields.get("error"):
            self.failed("agent", error.kind)
        if observation.done:
            self._rewards.observe(fields.get("final_score") or 0.0)

    def failed(self, source: str, kind: str) -> None:
        """Count an error of the agent, the caller or the server."""
        self._errors.labels(source, kind.lower()).inc()

    def text(self) -> bytes:
        """Write the figures of every worker in Prometheus's format."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        everyone = CollectorRegistry()
        MultiProcessCollector(everyone)
        return generate_latest(everyone)


def envelope_fields(observation: Observation) -> bytes:
    """Serialize the fields of OpenEnv's reply object, without its braces, in one pass."""
    fields = observation.__pydantic_serializer__.to_json(observation, exclude={"reward", "done"})
    reward, done = to_json(observation.reward), to_json(observation.done)
    return b'"observation":%b,"reward":%b,"done":%b' % (fields, reward, done)
