"""What environments share, so that making one costs next to nothing."""

import os
import pickle
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

from cachetools import LRUCache

from sql_env.server.blocking import fork_safe_lock
from sql_env.server.chat.tokenizers import load_chat
from sql_env.server.chat.transcript import Chat
from sql_env.server.engines.contract import Engine
from sql_env.server.engines.registry import ENGINES
from sql_env.server.episode.styles import Style, load_styles
from sql_env.server.episode.translator import Translator
from sql_env.server.files import cache_folder
from sql_env.server.grading.prepared.cache import Store
from sql_env.server.grading.prepared.played import on_engine
from sql_env.server.grading.prepared.tasks import PreparedTasks
from sql_env.server.kinds import kind_of
from sql_env.server.settings import Settings
from sql_env.server.tasks.catalogue import Catalogue, load_catalogue
from sql_env.server.tasks.task import Task
from sql_env.vocabulary import EngineName, parse_time

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_Loaded = tuple[Catalogue, PreparedTasks, Translator | None]
_loaded: LRUCache[Hashable, _Loaded] = LRUCache(8)
_loading = fork_safe_lock()  # Threads that start together load the data once.

# A tokenizer takes tens of megabytes, so the copies that arrive in one process share one.
_pickled = lru_cache(maxsize=4)(pickle.dumps)
_unpickled = lru_cache(maxsize=4)(pickle.loads)


@dataclass(frozen=True)
class Resources:
    """The tasks, their prepared answers, the tokenizer, the translator and the styles."""

    settings: Settings
    catalogue: Catalogue
    prepared: PreparedTasks
    translator: Translator | None
    styles: Mapping[str, Style]
    given_chat: Chat | None = None

    @cached_property
    def chat(self) -> Chat:
        """The chat format. The settings' one loads on first use, as scoring has no need of it."""
        return self.given_chat or load_chat(self.settings.tokenizer)

    def on_engine(
        self, task: Task, engine: EngineName | None = None, now: datetime | str | None = None
    ) -> Task:
        """Give a task the form in which it is played: on this engine, the settings' or its own."""
        time = parse_time(now) if now else None
        return on_engine(self.prepared, task, engine or self.settings.engine, time, refresh=True)

    def can_draw(self, task: Task, engine: EngineName | None = None) -> bool:
        """Tell whether a random draw may give this task, and so whether it is fit to train on."""
        return kind_of(self.prepared, self.on_engine(task, engine)).can_be_drawn()

    def engines(self) -> list[Engine]:
        """List the engines on which an episode runs if its reset names none."""
        used = {self.settings.engine, *self.catalogue.dialects}
        return [engine for engine in ENGINES.values() if engine.dialect in used]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names its files, which the other side loads once, and holds the tokenizer."""
        return _restore, (self.settings, _pickled(self.chat))


def load_resources(settings: Settings, tokenizer: object = None) -> Resources:
    """Load or reuse what these settings name. A `tokenizer` takes the place of theirs."""
    settings = settings.with_absolute_paths()  # A pickle may be opened in another folder.
    key = settings, cache_folder()
    with _loading:
        if key not in _loaded or _loaded[key][0].is_stale():
            _loaded[key] = _load(settings)
        catalogue, prepared, translator = _loaded[key]
    chat = None if tokenizer is None else load_chat(tokenizer)
    return Resources(settings, catalogue, prepared, translator, load_styles(settings.styles), chat)


def settings_for(data: Paths | None, styles: Paths | None = None) -> Settings:
    """Read the settings from the process's variables. `data` and `styles` replace theirs."""
    variables = tuple(
        (name, os.environ[name]) for name in os.environ if name.startswith("SQL_ENV_")
    )
    return _settings(_as_paths(data), _as_paths(styles), variables)


def store_for(settings: Settings | None = None) -> Store | None:
    """Give the store of prepared tasks, unless these settings, or the process's, turn it off."""
    capacity = (settings or settings_for(None)).store_bytes
    return Store(cache_folder().absolute() / "prepared", capacity) if capacity else None


def _as_paths(paths: Paths | None) -> tuple[Path, ...] | None:
    if isinstance(paths, (str, os.PathLike)):
        paths = [paths]
    return None if paths is None else tuple(map(Path, paths))


@lru_cache(maxsize=8)
def _settings(
    data: tuple[Path, ...] | None, styles: tuple[Path, ...] | None, variables: object
) -> Settings:
    """Load the settings. `variables` is only a part of the cache's key."""
    return Settings.load(data=data, styles=styles, port=0)  # PORT may be the host program's own


def _load(settings: Settings) -> _Loaded:
    translator = None
    if settings.translator_url and settings.translator_model:
        key = settings.translator_api_key
        translator = Translator(
            settings.translator_url,
            settings.translator_model,
            key.get_secret_value() if key else None,
        )
    store = store_for(settings)
    prepared = PreparedTasks(settings.limits, settings.grading_cache_bytes, store=store)
    return load_catalogue(settings.data), prepared, translator


def _restore(settings: Settings, chat: bytes) -> Resources:
    return load_resources(settings, _unpickled(chat))
