"""The baseline policy: rules of English over the question and the schema, with no model.

It knows no task and no database, and sees only what any agent sees. It is a floor for models to
beat: it reads simple questions about a table and its neighbours, and no more. Its rules were
checked against Spider's training questions, and not against the dev split. It does not read hints.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from sql_env.agents.guessing import (
    guess_query,
    guess_write,
    ranked_tables,
    read_tables,
    read_values,
)
from sql_env.models import Message, SQLObservation
from sql_env.server.actions.reading import as_reply
from sql_env.server.actions.table import Command

_TABLES_TRIED = 2
_QUESTION_CHARS = 1000
_ASKED = re.compile(r"^(?:Next question|Question): (.*)", re.MULTILINE)


def heuristic_reply(observation: SQLObservation) -> str:
    """Choose a reply: look at the likeliest tables, try a query on each, and answer with the best.

    A pure function of the observation, whose `messages` must be whole (not the delta view).
    """
    return as_reply(_next_command(observation), observation.reply_style)


def _next_command(observation: SQLObservation) -> Command:
    messages, start = observation.messages, _start_of_turn(observation)
    responses, in_this_turn = _responses(messages), _responses(messages[start:])

    def seen(command: Command) -> str:
        """A table is the same in every turn, but a query's score is not."""
        known = in_this_turn if command.type == "query" else responses
        return known.get(as_reply(command, observation.reply_style), "")

    steps_to_spare = observation.steps_left - 1
    question = observation.task_description[:_QUESTION_CHARS]
    said = (message["content"] for message in messages[:start] if message["role"] != "assistant")
    earlier = [asked[:_QUESTION_CHARS] for text in said for asked in _ASKED.findall(text)]

    overview = Command("describe", "")
    tables = read_tables(observation.schema) or read_tables(seen(overview))
    if not tables:
        can_look = steps_to_spare and not seen(overview)
        return overview if can_look else Command("answer", "SELECT NULL")
    # A follow-up may name no table, and a faulty query often reads the right ones.
    context = [*reversed(earlier), (observation.faulty_query or "")[:_QUESTION_CHARS]]
    tables = ranked_tables(" ".join([question, *filter(None, context)]), tables)
    likeliest = tables[:_TABLES_TRIED]

    samples = {Command("sample", table.name): table for table in likeliest}
    values = {
        text: column
        for action, table in reversed(samples.items())
        for text, column in read_values(table, seen(action))
    }
    queries = [
        guess_write(question, main, values)
        if observation.kind == "write"
        else guess_query(question, [main, *(t for t in tables if t is not main)], values, earlier)
        for main in likeliest
    ]
    for action in (*samples, *(Command("query", sql) for sql in queries)):
        if steps_to_spare and not seen(action):
            return action
    return Command("answer", max(queries, key=lambda sql: _rank(seen(Command("query", sql)))))


def _start_of_turn(observation: SQLObservation) -> int:
    """Find the message that asked this question, after a response and a blank line."""
    asking = (
        position
        for position, message in enumerate(observation.messages)
        if message["role"] != "assistant"
        and observation.task_description in message["content"].partition("\n\n")[2]
    )
    return max(asking, default=0) if observation.turn else 0


def _responses(messages: Sequence[Message]) -> dict[str, str]:
    return {
        reply["content"]: _unwrapped(response["content"])
        for reply, response in pairwise(messages)
        if reply["role"] == "assistant"
    }


def _unwrapped(response: str) -> str:
    return response.removeprefix("<observation>\n").removesuffix("\n</observation>")


def _rank(response: str) -> tuple[bool, float, bool]:
    """Rank a query by whether it ran, then by its score if shown, and then by having rows."""
    score = re.search(r"^Not correct\. Score: (\d\.\d+)", response, re.M)
    ran = not response.startswith("Error:")
    return (
        ran,
        float(score[1]) if score else 0.0,
        not re.search(r"\(0 rows\)|^No row would", response),
    )
