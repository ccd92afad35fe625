"""An evaluation's episodes, played by actors on a Ray cluster."""

import asyncio
import logging
import os
import pickle
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sql_env.errors import DataError, TokenizerError, UsageError
from sql_env.integrations.ray_cluster import ray_cluster
from sql_env.startup import skip_stock_web_ui

# An actor imports this module before it can skip OpenEnv's web page, so these imports wait.
if TYPE_CHECKING:
    from sql_env.agents.evaluation.runner import Job, Play
    from sql_env.agents.policies import Policy
    from sql_env.agents.runs.records import EpisodeRecord
    from sql_env.agents.targets import Target
    from sql_env.options import EpisodeOptions

logger = logging.getLogger(__name__)

_DEATHS_PER_EPISODE = 3


@asynccontextmanager
async def open_ray_players(
    address: str, target: "Target", policy: "Policy", options: "EpisodeOptions", concurrency: int
) -> AsyncIterator["Play"]:
    """Yield a function that plays a job on an actor: one a CPU, or one a GPU for a local model."""
    from sql_env.agents.rollouts import first_error

    with ray_cluster(address), first_error():
        import ray

        resources = ray.cluster_resources()
        on_gpus = policy.info().kind == "transformers" and resources.get("GPU", 0) >= 1
        actors = max(1, min(concurrency, int(resources.get("GPU" if on_gpus else "CPU", 0))))
        worker = ray.remote(num_cpus=1, num_gpus=int(on_gpus), max_concurrency=concurrency)(_Worker)
        # A new target has loaded nothing, so each actor reads the data under its own settings.
        setup = pickle.dumps((replace(target), policy, options))
        async with asyncio.TaskGroup() as group:
            pool = _ActorPool(worker, setup, group)
            for _ in range(actors):
                pool.add_actor(slots=-(-concurrency // actors))
            try:
                yield pool.play
            finally:
                pool.cancel_starts()


class _Worker:
    async def start(self, setup: bytes, variables: Mapping[str, str]) -> None:
        skip_stock_web_ui()
        os.environ.update(variables)
        from sql_env.agents.evaluation.runner import open_player

        target, policy, options = pickle.loads(setup)
        target.check()  # A node without the data must stop the run, not fail its episodes.
        self._stack = AsyncExitStack()  # It lasts as long as the process.
        self._play = await self._stack.enter_async_context(open_player(target, policy, options))

    async def play(self, job: "Job") -> "EpisodeRecord":
        return await self._play(job)


class _ActorPool:
    """An actor takes episodes only once it has started, so none waits on a node that is full.

    Ray's own restarts would hold a dead actor's episodes until it had somewhere to run again.
    """

    def __init__(self, worker: Any, setup: bytes, group: asyncio.TaskGroup) -> None:
        self._worker = worker
        self._setup = setup
        self._group = group
        self._starting: list[asyncio.Task[None]] = []
        self._slots: dict[Any, int] = {}
        """Each living actor, and how many episodes it plays at once."""
        self._free: asyncio.Queue[Any] = asyncio.Queue()
        """An actor once for each of its idle slots."""

    def add_actor(self, slots: int) -> None:
        self._starting.append(self._group.create_task(self._start_actor(slots)))

    def cancel_starts(self) -> None:
        for task in self._starting:
            task.cancel()

    async def _start_actor(self, slots: int) -> None:
        from ray.exceptions import RayTaskError

        # These variables set limits and caches, which must be the same on every actor.
        variables = {k: v for k, v in os.environ.items() if k.startswith("SQL_ENV_")}
        actor = self._worker.remote()
        try:
            await actor.start.remote(self._setup, variables)
        except RayTaskError as error:
            if isinstance(error.cause, (UsageError, DataError, TokenizerError)):
                raise type(error.cause)(f"On a Ray worker: {error.cause}") from error
            raise
        self._slots[actor] = slots
        for _ in range(slots):
            self._free.put_nowait(actor)

    async def play(self, job: "Job") -> "EpisodeRecord":
        from ray.exceptions import OutOfMemoryError, RayActorError

        from sql_env.agents.runs.records import EpisodeRecord, Problem

        for _ in range(_DEATHS_PER_EPISODE):
            while (actor := await self._free.get()) not in self._slots:
                pass
            try:
                episode = await actor.play.remote(job)
            except (RayActorError, OutOfMemoryError):
                if slots := self._slots.pop(actor, 0):
                    logger.warning("A Ray worker died. Its episodes will be played again")
                    self.add_actor(slots)
            else:
                self._free.put_nowait(actor)
                return episode
        failure = Problem(kind="environment", message="Each Ray worker that played it died")
        return EpisodeRecord(task_id=job.name, sample=job.sample, failure=failure)
