"""Settings, each of which is also an environment variable. docs/reference.md describes them."""

import os
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import NoDecode

from sql_env.server.engines.limits import Limits
from sql_env.server.files import spider_folder
from sql_env.server.host.settings import ServerSettings
from sql_env.vocabulary import EngineName, Mode

_LIMITS = Limits()


class Settings(ServerSettings):
    """A server's settings, and SQLEnv's own: its data, its translator and a query's limits."""

    data: Annotated[tuple[Path, ...], NoDecode] = ()
    styles: Annotated[tuple[Path, ...], NoDecode] = ()
    tokenizer: str | None = None
    mode: Mode = "practice"
    engine: EngineName | None = None
    grading_cache_bytes: PositiveInt = 256_000_000
    store_bytes: NonNegativeInt = 2_000_000_000

    translator_url: str | None = None
    translator_model: str | None = None
    translator_api_key: SecretStr | None = None

    max_sql_chars: PositiveInt = _LIMITS.max_sql_chars
    max_value_bytes: PositiveInt = Field(_LIMITS.max_value_bytes, le=1_000_000_000)
    max_result_rows: PositiveInt = _LIMITS.max_result_rows
    max_result_bytes: PositiveInt = _LIMITS.max_result_bytes
    max_shown_rows: PositiveInt = _LIMITS.max_shown_rows
    max_shown_chars: PositiveInt = _LIMITS.max_shown_chars
    vm_steps: PositiveInt = _LIMITS.vm_steps
    cpu_seconds: PositiveFloat = _LIMITS.cpu_seconds
    query_memory_bytes: PositiveInt = _LIMITS.query_memory_bytes
    sandboxes: PositiveInt = _LIMITS.sandboxes

    @property
    def has_private_data(self) -> bool:
        """Whether any data is served besides the built-in tasks and the fetched Spider."""
        return any(path.expanduser().resolve() != spider_folder().resolve() for path in self.data)

    def with_absolute_paths(self) -> Self:
        """Copy the settings for a process that has another working directory."""
        given = {name: paths for name in ("data", "styles") if (paths := getattr(self, name))}
        for name, paths in given.items():
            given[name] = tuple(path.expanduser().absolute() for path in paths)
        return self.model_copy(update=given)

    @field_validator("data", "styles", mode="before")
    @classmethod
    def _split_paths(cls, value: Any) -> Any:
        return list(filter(None, value.split(os.pathsep))) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _translator_has_a_model(self) -> Self:
        if bool(self.translator_url) != bool(self.translator_model):
            raise ValueError("set both SQL_ENV_TRANSLATOR_URL and SQL_ENV_TRANSLATOR_MODEL")
        return self

    @cached_property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in fields(Limits)})
