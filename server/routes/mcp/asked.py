"""What an episode has asked so far, for the `question` tool."""

from dataclasses import dataclass
from typing import Self

from sql_env.server.engines.registry import ENGINES
from sql_env.server.episode import prompts
from sql_env.server.episode.resources import Resources
from sql_env.server.episode.state import Episode, messages_of
from sql_env.server.kinds import kind_of
from sql_env.vocabulary import EngineName, TaskKind


@dataclass(frozen=True, slots=True)
class Asked:
    """Each question in the transcript's words. The first comes with the tables."""

    kind: TaskKind
    engine: EngineName
    turn_count: int
    questions: tuple[str, ...]
    names_engine: bool
    """A client reads its instructions once, and they may have named another engine."""

    @classmethod
    def of(cls, resources: Resources, episode: Episode) -> Self:
        task, options = resources.catalogue.get(episode.task_id), episode.options
        engine = options.engine or task.database.engine.dialect
        task = resources.task_of(episode) if episode.turn else task
        _, first = messages_of(episode.segments[:1])
        later = [
            prompts.next_question(resources.styles[options.style], turn, options)
            for turn in kind_of(resources.prepared, task).turns()[1 : episode.turn + 1]
        ]
        names_engine = len({*resources.engines(), ENGINES[engine]}) > 1
        return cls(task.kind, engine, episode.turn_count, (first["content"], *later), names_engine)

    @property
    def text(self) -> str:
        """A question may build on those before it, so they come too."""
        opening = f"The database is {ENGINES[self.engine].name}.\n" * self.names_engine
        if self.turn_count == 1:
            return opening + self.questions[0]
        number, count = len(self.questions), self.turn_count
        place = f"This is a dialogue. Answer the last question above, which is {number} of {count}."
        more = " The result of `answer` brings the next." if number < count else ""
        return opening + "\n\n".join([*self.questions, place + more])
