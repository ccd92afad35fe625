"""The served environment, with what SQLEnv's own routes need of it."""

from dataclasses import dataclass

from sql_env.server.engines.registry import DEFAULT_ENGINE
from sql_env.server.episode.resources import Resources
from sql_env.server.host.service import Service
from sql_env.vocabulary import EngineName


@dataclass(frozen=True, kw_only=True)
class SQLService(Service):
    """A stored episode names its task, which `resources` hold."""

    resources: Resources

    @property
    def usual_engine(self) -> EngineName:
        """For what is said before there is an episode."""
        return self.resources.settings.engine or DEFAULT_ENGINE.dialect
