"""A stored episode in the model's place, so that its replies can be graded again."""

import re
from collections import deque

from sql_env.agents.evaluation.records import EpisodeRecord, Step
from sql_env.models import SQLObservation
from sql_env.server.chat.endpoint import ModelReply
from sql_env.server.engines.registry import ENGINES
from sql_env.vocabulary import BUILT_IN_STYLES

_OF_THE_MODEL = ("prompt", "cut_replies", "prompt_cut", "temperature_dropped", "usage")


class OutdatedError(Exception):
    """The stored replies do not answer what the task asks today, so the model must play again."""


class Recording:
    """Gives a stored episode's replies turn by turn, and checks that they still fit its task."""

    def __init__(self, stored: EpisodeRecord, style: str) -> None:
        self._stored, self._style = stored, style
        self._turns = stored.each_turn()
        self._left = [
            deque(step for step in stored.steps if step.turn == number)
            for number in range(len(self._turns))
        ]
        self._steps: list[Step] = []

    async def reply(self, seen: SQLObservation, _: int) -> ModelReply:
        left, cut_short = self._left[seen.turn], self._turns[seen.turn].cut_short
        if not left and not cut_short:
            raise OutdatedError("The step that ended the episode does not end it any more")
        return ModelReply(left[0].reply if left else "", cut_short)

    def watch(self, seen: SQLObservation, step: Step | None) -> None:
        """Raise OutdatedError at a question that the model was not asked."""
        if step is None:
            if not self._opens_alike(seen):
                raise OutdatedError("The task's prompt has changed")
            return
        left = self._left[step.turn]
        if seen.turn != step.turn and not self._goes_on_alike(seen, left[-1]):
            raise OutdatedError("A later question of the dialogue has changed")
        # A step that is not graded keeps the response that the model saw.
        stored, is_graded = left.popleft(), seen.correct is not None
        self._steps.append(step if is_graded else stored.model_copy(update={"reward": step.reward}))

    def record(self, replayed: EpisodeRecord) -> EpisodeRecord:
        """Join the new grades to what the model read and wrote."""
        kept = {name: getattr(self._stored, name) for name in _OF_THE_MODEL}
        return replayed.model_copy(update={**kept, "steps": tuple(self._steps)})

    def _opens_alike(self, seen: SQLObservation) -> bool:
        """What a prompt shows of the data may differ, and so may a built-in system prompt."""
        stored = self._stored
        if (seen.turn_count, seen.faulty_query) != (len(self._turns), stored.faulty_query):
            return False
        was, now = ([m["content"] for m in prompt] for prompt in (stored.prompt, seen.messages))
        engine = ENGINES[seen.engine].name
        if engine in now[0] and engine not in "".join(was):
            return False
        first = -1 if self._style in BUILT_IN_STYLES else 0
        pattern = re.escape("\n".join(now[first:]))
        for data in filter(None, (seen.schema, seen.faulty_result)):
            pattern = pattern.replace(re.escape(data), ".*")
        return re.fullmatch(pattern, "\n".join(was[first:]), re.DOTALL) is not None

    def _goes_on_alike(self, seen: SQLObservation, last_of_turn: Step) -> bool:
        """The next question ends a turn's last response, with its evidence and hint."""
        question, response = seen.task_description, seen.messages[-1]["content"]
        is_same = question == self._turns[seen.turn].question
        return is_same and last_of_turn.response.endswith(response[response.rfind(question) :])
