"""The hidden world: cached copies that go stale, and the traffic that reads them."""

import random
from dataclasses import dataclass

from cache_env.models import ActionType
from cache_env.server.tasks import Task

REFRESH_CATCHES_UPDATE = 0.6
"""A refresh asks a replica, which has the origin's latest change only this often."""
COLD_MISSES = 0.5
"""An invalidated copy is gone until it is loaded again, and this share of the step misses it."""
_BUSIEST_TRAFFIC = 60


@dataclass(slots=True)
class Item:
    key: str
    ttl: int
    update_rate: float
    traffic: float
    """Mean requests a step."""
    age: int
    outdated: bool
    """The origin has changed since this copy was loaded."""
    access_count: int = 0
    reported_stale: bool = False

    @property
    def stale(self) -> bool:
        return self.outdated or self.age >= self.ttl


class World:
    """Every step draws the same numbers whatever the agent does, so a seed fixes all the luck."""

    def __init__(self, task: Task, seed: int) -> None:
        # Of a generator's methods, only `random` is promised to stay the same in every Python.
        self._random = random.Random(f"{task.id}/{seed}")
        self._noise = task.noise
        chance = self._random.random
        (shortest, longest), (calmest, wildest) = task.ttls, task.update_rates
        # Popularity follows Zipf's law, as in real caches, and a key says nothing of it.
        ranks = sorted(range(1, task.items + 1), key=lambda _: chance())
        self.items: dict[str, Item] = {}
        for number, rank in enumerate(ranks):
            ttl = shortest + int(chance() * (longest - shortest + 1))
            rate = calmest + chance() * (wildest - calmest)
            age = int(chance() * ttl)
            outdated = chance() > (1 - rate) ** age
            key = f"item_{number}"
            self.items[key] = Item(key, ttl, rate, _BUSIEST_TRAFFIC / rank, age, outdated)
        self._serve()

    def play(self, action: ActionType, item: Item) -> float:
        """Act, then let a step pass. Returns the share of its requests that hit a fresh copy."""
        replica_is_current = self._random.random() < REFRESH_CATCHES_UPDATE
        if action != "keep":
            item.age = 0
            if action == "invalidate" or replica_is_current:
                item.outdated = False
        return self._serve(cold=item if action == "invalidate" else None)

    def _serve(self, cold: Item | None = None) -> float:
        """Serve a step's requests; then the copies age, origins change and reports come in."""
        chance = self._random.random
        served, fresh = 0, 0.0
        for item in self.items.values():
            requests = int(item.traffic * (0.5 + chance()))
            item.access_count += requests
            served += requests
            if item is cold:
                fresh += requests * (1 - COLD_MISSES)
            elif not item.stale:
                fresh += requests
            item.age += 1
            item.outdated |= chance() < item.update_rate
            item.reported_stale = item.stale != (chance() < self._noise)
        return fresh / served
