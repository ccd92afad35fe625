"""A server's settings, each of which is also an environment variable."""

import os
import secrets
import sys
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Annotated, Any, Self

from pydantic import (
    AliasChoices,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from sql_env.errors import UsageError

SHARED_FOLDER = "SQL_ENV_WORKER_FOLDER"
"""The variable through which `serve` tells its workers of their common folder."""
SHARED_KEY = "SQL_ENV_WORKER_KEY"
"""The variable through which `serve` tells its workers of the API key that it has made."""


class ServerSettings(BaseSettings):
    """What any server needs. A subclass may add fields, and set its own `env_prefix`."""

    model_config = SettingsConfigDict(
        env_prefix="SQL_ENV_", env_ignore_empty=True, frozen=True, populate_by_name=True
    )

    host: str = "127.0.0.1"
    port: int = Field(7860, ge=0, le=65535, validation_alias=AliasChoices("port", "PORT"))
    workers: PositiveInt = 1
    max_sessions: PositiveInt = 16_384
    idle_seconds: PositiveFloat = 3600
    max_message_bytes: PositiveInt = 1_000_000
    api_key: SecretStr | None = None
    public: bool = False
    allowed_origins: Annotated[tuple[str, ...], NoDecode] = ()

    @property
    def has_private_data(self) -> bool:
        """Whether other machines must be kept out by default. A subclass may say so."""
        return False

    @property
    def needs_made_key(self) -> bool:
        """Whether the server must make a key, as it holds private data and was given none."""
        return self.has_private_data and self.api_key is None and not self.public

    def make_key(self) -> str:
        """Make an API key for a server that was given none, and print it."""
        key = secrets.token_hex(16)
        callers = "callers from other machines" if is_loopback(self.host) else "all callers"
        print(
            f"API key: {key}\nThe server holds your own data, so {callers} need this key. Set "
            f"{self.variable('api_key')} to choose one, or {self.variable('public')}=1 for none.",
            file=sys.stderr,
        )
        return key

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: Any) -> Any:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Read the environment, under any overrides that are not None."""
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = "".join(f"{cls.variable(str(part))}: " for part in problem["loc"][:1])
            raise UsageError(name + problem["msg"]) from None

    @classmethod
    def from_flags(cls, flags: Mapping[str, str | None]) -> Self:
        """Write each flag to its variable, so that workers read it too, and load the settings."""
        os.environ.update({cls.variable(name): v for name, v in flags.items() if v is not None})
        return cls.load()

    @classmethod
    def variable(cls, name: str) -> str:
        """Name the environment variable of a setting."""
        prefix = "" if name.lower() == "port" else cls.model_config["env_prefix"]
        return prefix + name.upper()


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host == "localhost"
