import time
from types import SimpleNamespace

import pytest

from sql_env.server.host.failures import CapacityError, ConflictError, ExpiredError
from sql_env.server.host.store import EpisodeStore


def add(store, name, done=False):
    store.add(SimpleNamespace(id=name), None, done=done)


def test_a_finished_episode_makes_way_and_a_live_one_never_does():
    store = EpisodeStore(capacity=2, idle_seconds=60)
    add(store, "live")
    add(store, "finished", done=True)
    add(store, "new")
    with pytest.raises(CapacityError):
        add(store, "one too many")
    with pytest.raises(ExpiredError):
        store.get("finished")
    assert store.get("live").episode.id == "live"


def test_an_idle_episode_frees_its_place_and_says_that_it_expired():
    store = EpisodeStore(capacity=1, idle_seconds=0.01)
    add(store, "idle")
    time.sleep(0.02)
    add(store, "new")
    with pytest.raises(ExpiredError, match="'idle' has expired"):
        store.get("idle")


def test_of_two_workers_stepping_one_episode_the_second_is_told(tmp_path):
    first, second = (EpisodeStore(5, 60, tmp_path / "episodes") for _ in range(2))
    add(first, "shared")
    mine, theirs = first.get("shared"), second.get("shared")
    first.update(mine, done=False)
    with pytest.raises(ConflictError):
        second.update(theirs, done=False)
